"""structlog lines that go where the host sends them. Until it does, Python prints warnings on standard error."""

import logging
import sys
from typing import Any

_stdlib = logging.getLogger("toolaware")


def enabled(level: int) -> bool:
    """Whether a line of this level could reach anyone."""
    return _host_uses_structlog() or _stdlib.isEnabledFor(level)


def log(level: int, event: str, **fields: Any) -> None:
    """Write one line. Fields must already be redacted."""
    if not enabled(level):
        return
    import structlog

    if _host_uses_structlog():
        logger = structlog.get_logger("toolaware")
    else:
        # Unconfigured structlog prints to stdout; the standard library's logger keeps to its level.
        logger = structlog.wrap_logger(
            _stdlib,
            processors=[structlog.processors.KeyValueRenderer(key_order=["event"])],
            wrapper_class=structlog.stdlib.BoundLogger,
        )
    logger.log(level, event, **fields)


def _host_uses_structlog() -> bool:
    is_configured = getattr(sys.modules.get("structlog"), "is_configured", None)
    return is_configured is not None and bool(is_configured())
