"""Limit the free memory that glibc's allocator retains. With another C library, nothing is done."""

import ctypes
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MMAP_THRESHOLD_BYTES = 7 << 20
"""A 1080p frame is smaller, and reuses heap memory. A 4K frame is larger, and is unmapped when freed."""


def _load_glibc() -> ctypes.CDLL | None:
    return libc if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim") else None


def use_single_arena() -> None:
    """Make all threads share one malloc arena, because each arena retains its own free memory.

    Call before the first thread starts: an arena that already exists stays in use.
    """
    if libc := _load_glibc():
        libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return free heap memory to the operating system, and limit the free memory that malloc retains.

    Call after loading a model or a label file, before the workers start.
    """
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MMAP_THRESHOLD_BYTES)  # the ratio that glibc itself uses
        libc.malloc_trim(0)
