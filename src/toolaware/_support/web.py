"""What the library's HTTP clients share: those of models, MCP servers and HTTP tools."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ssl import SSLContext


def retry_after(headers: Mapping[str, Any]) -> float | None:
    """The seconds that a response asks its client to wait: as a number, an HTTP date or `Retry-After-Ms`."""
    from email.utils import parsedate_to_datetime

    given = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", given.get(name, "")):
            return float(given[name]) / per_second
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(given.get("retry-after", "")).timestamp() - time.time(), 0.0)
    return None


@cache
def tls_context() -> "SSLContext":
    """Made once: loading a file of certificates is most of what a new client costs."""
    import httpx2

    return httpx2.create_ssl_context()
