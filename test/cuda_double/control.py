"""Loads the double into this process, changes its settings and reads its counters."""

import contextlib
import ctypes
import functools
from collections import Counter
from collections.abc import Iterator

from .library import built

# Counts of driver calls are also summed under these names.
KINDS = {
    "launch": ("cuLaunchKernel",),
    "replay": ("cuGraphLaunch",),
    "instantiate": ("cuGraphInstantiate",),
    "allocate": (
        *("cuMemAlloc", "cuMemAllocManaged", "cuMemAllocFromPoolAsync"),
        *("cuMemHostAlloc", "cuMemHostRegister"),
    ),
    "free": ("cuMemFree", "cuMemFreeHost", "cuMemFreeAsync", "cuMemHostUnregister"),
    "copy": ("cuMemcpyAsync", "cuMemcpyHtoDAsync", "cuMemcpyDtoH"),
    "fill": ("cuMemsetD8Async", "cuMemsetD16Async", "cuMemsetD32Async"),
    "wait": ("cuEventSynchronize", "cuStreamSynchronize"),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Makes the double this process's driver, for good."""
    ctypes.CDLL(str(built() / "runtime/libcuda.so.1"))
    ctypes.CDLL(str(built() / "development/libcuda.so"))
    if not all(hasattr(ctypes.CDLL(name), "cudaDoubleCounts") for name in ("libcuda.so", "libcuda.so.1")):
        raise RuntimeError("another CUDA driver was loaded before the double")
    library = ctypes.CDLL("libcuda.so.1")
    library.cudaDoubleCounts.restype = library.cudaDoubleLastFault.restype = ctypes.c_char_p
    library.cudaDoubleExchangeSetting.restype = ctypes.c_bool
    return library


def is_loaded() -> bool:
    return load.cache_info().currsize > 0


def exchange_setting(name: str, value: int) -> int:
    """Changes a setting, and returns what it was."""
    cell = ctypes.c_uint64(value)
    if not load().cudaDoubleExchangeSetting(name.upper().encode(), ctypes.byref(cell)):
        raise TypeError(f"the double has no setting {name!r}")
    return cell.value


@contextlib.contextmanager
def configured(**settings: int) -> Iterator[None]:
    """Changes settings for a while, as in `configured(devices=2, capacity=1 << 20)`."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(exchange_setting, name, exchange_setting(name, value))
        yield


def _totals() -> Counter[str]:
    lines = load().cudaDoubleCounts().decode().splitlines()
    totals = Counter({name: int(amount) for name, amount in map(str.split, lines)})
    totals.update({kind: sum(totals[name] for name in names) for kind, names in KINDS.items()})
    return totals


@contextlib.contextmanager
def counting() -> Iterator[Counter[str]]:
    """Yields a counter that, after the block, holds what happened in it on any thread."""
    before, counts = _totals(), Counter[str]()
    try:
        yield counts
    finally:
        counts.update({name: n - before[name] for name, n in _totals().items() if n != before[name]})


def live_bytes(where: int | str | None = None) -> int:
    """The bytes now allocated: on the device with this number, pinned on the "host", or in all."""
    return _totals()["live_bytes" if where is None else f"live_bytes:{where}"]


def live_graphs() -> int:
    """The graphs that have been instantiated and not destroyed."""
    return _totals()["live_graphs"]
