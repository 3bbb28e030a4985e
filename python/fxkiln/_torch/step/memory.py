"""Gives back what compiling a step leaves resident, which would otherwise stay for the whole run."""

import contextlib
import ctypes
import gc
import mmap
from pathlib import Path

from sympy.core.cache import clear_cache
from torch._subclasses.fake_tensor import FakeTensorMode


def return_unused_memory() -> None:
    FakeTensorMode.cache_clear()
    clear_cache()
    gc.collect()
    library = ctypes.CDLL(None)
    with contextlib.suppress(AttributeError):  # Only glibc has it.
        library.malloc_trim(0)
    for start, end in _unchanged_mappings("/torch_mlir/"):
        library.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def _unchanged_mappings(folder: str) -> list[tuple[int, int]]:
    """Read-only pages that equal their file. The system maps them again if they are used again."""
    found, span = [], None
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/smaps").read_text(errors="replace").splitlines():
            name, value, *_ = [*line.split(), ""]
            if not name.endswith(":"):
                span = name.partition("-") if value.startswith("r-") and folder in line else None
            elif name in ("Anonymous:", "Swap:") and value != "0":
                span = None
            elif name == "VmFlags:" and span:
                found.append((int(span[0], 16), int(span[2], 16)))
    return found
