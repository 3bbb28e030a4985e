"""Calls the driver API directly, as another library in the process would."""

import ctypes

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
