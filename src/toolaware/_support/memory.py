"""Giving freed memory back to the system.

Once glibc has freed one large block, it keeps up to twice that much at the end of every thread's heap, for good.
What is free between blocks it keeps until it is asked.
"""

import os
import threading
from contextlib import suppress

AFTER_SECONDS = 1.0  # by when the caller has let go of its values too
KEPT_BYTES = 4 * 2**20  # at the end of a heap

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HOSTS_CHOICE = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


def give_back_soon() -> None:
    """Call it at work on megabytes, before that is freed. With another C library it does nothing."""
    with suppress(ImportError, OSError, AttributeError, TypeError, RuntimeError):  # the last, at exit
        import ctypes

        libc = ctypes.CDLL(None)
        timer = threading.Timer(AFTER_SECONDS, libc.malloc_trim, [0])
        if _HOSTS_CHOICE.isdisjoint(os.environ):
            libc.mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
            libc.mallopt(_M_MMAP_THRESHOLD, KEPT_BYTES // 2)
        timer.name, timer.daemon = "toolaware-trim", True
        timer.start()
