"""Giving freed memory back to the system. glibc keeps what is free between blocks until it is asked."""

import threading
from contextlib import suppress

AFTER_SECONDS = 1.0  # by when the caller has let go of its values too


def give_back_soon() -> None:
    """Call it at work on megabytes, before that is freed. With another C library it does nothing."""
    with suppress(ImportError, OSError, AttributeError, TypeError, RuntimeError):  # the last, at exit
        import ctypes

        timer = threading.Timer(AFTER_SECONDS, ctypes.CDLL(None).malloc_trim, [0])
        timer.name, timer.daemon = "toolaware-trim", True
        timer.start()
