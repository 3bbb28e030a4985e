"""Asks Linux for huge pages under weights. A product of few rows streams them, and waits for the TLB.

It is only advice, which an older kernel or another file system ignores.
"""

import contextlib
import ctypes
import mmap

import numpy as np

_HUGE_PAGE_BYTES = 2 << 20
_MADV_COLLAPSE = 25  # From Linux 6.1. Python has no name for it.


def advise_huge(mapping: mmap.mmap) -> None:
    """For a file, before it is touched."""
    with contextlib.suppress(OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)


def make_huge(memory: np.ndarray) -> None:
    """For private memory that has been filled."""
    start = memory.ctypes.data + -memory.ctypes.data % _HUGE_PAGE_BYTES
    length = (memory.ctypes.data + memory.nbytes - start) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES
    if length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_COLLAPSE)
