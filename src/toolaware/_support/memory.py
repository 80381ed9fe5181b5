"""Giving freed memory back to the system. glibc keeps it, in a heap for each thread, for as long as it likes."""

import threading
from contextlib import suppress

AFTER_SECONDS = 1.0  # by when the caller has let go of its values too


def give_back_soon() -> None:
    """Call it after work on megabytes."""
    timer = threading.Timer(AFTER_SECONDS, _trim)
    timer.name, timer.daemon = "toolaware-trim", True
    with suppress(RuntimeError):  # the process is ending
        timer.start()


def _trim() -> None:
    with suppress(ImportError, OSError, AttributeError, TypeError):  # another C library
        import ctypes

        ctypes.CDLL(None).malloc_trim(0)
