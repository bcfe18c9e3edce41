"""Keeping freed memory for reuse.

glibc hands every large array back to the system, and then faults its pages in again. That can
take as long as the convolution that fills it.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # the options of `mallopt`
_users: list[None] = []  # the blocks that are under way, in any thread


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep what is freed, until the last of these blocks ends."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    _users.append(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _users.pop()
        if not _users:  # to where glibc's own adjustment ends after the first large arrays
            libc.mallopt(_MMAP_MAX, 2**16)
            libc.mallopt(_MMAP_THRESHOLD, 2**25)
            libc.mallopt(_TRIM_THRESHOLD, 2**26)
            libc.malloc_trim(0)
