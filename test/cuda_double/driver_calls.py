"""Calls the driver API directly, as another library in the process would."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

import numpy as np

from .control import load


class DriverError(Exception):
    pass


def call(name: str, *arguments: object) -> None:
    """Calls a driver function. Python integers are passed as 64 bits."""
    function = ctypes.c_void_p()
    load().cuGetProcAddress(name.encode(), ctypes.byref(function), 0, 0)
    widened = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in arguments]
    if result := ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*widened):
        call("cuGetErrorName", result, ctypes.byref(error := ctypes.c_char_p()))
        raise DriverError(f"{name}: {error.value.decode()}: {load().cudaDoubleLastFault().decode()}")


def fetch(name: str, *arguments: object) -> int:
    """Calls a driver function that returns a handle or an address through its first parameter."""
    call(name, ctypes.byref(value := ctypes.c_uint64()), *arguments)
    return value.value


def current_device() -> int | None:
    """The device whose context is current on this thread."""
    return fetch("cuCtxGetDevice") if fetch("cuCtxGetCurrent") else None


@contextlib.contextmanager
def context_of(device: int) -> Iterator[None]:
    call("cuCtxPushCurrent", fetch("cuDevicePrimaryCtxRetain", device))
    try:
        yield
    finally:
        call("cuCtxPopCurrent", None)


def upload(array: np.ndarray) -> int:
    """The address of a new copy on the current device."""
    address = fetch("cuMemAlloc", array.nbytes)
    call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, None)
    return address


def download(address: int, like: np.ndarray) -> np.ndarray:
    array = np.empty_like(like)
    call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array


def load_kernel(ptx: str, name: str) -> int:
    return fetch("cuModuleGetFunction", fetch("cuModuleLoadDataEx", ptx.encode(), 0, 0, 0), name.encode())


def launch(
    kernel: int,
    pointers: Sequence[int],
    grid: tuple[int, int] = (1, 1),
    threads: int = 32,
    shared_bytes: int = 0,
    stream: int = 0,
) -> None:
    values = [ctypes.c_uint64(pointer) for pointer in pointers]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    call("cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, shared_bytes, stream, arguments, None)
