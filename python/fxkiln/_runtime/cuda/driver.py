"""The few calls of the CUDA driver that IREE does not make for us."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

from ..._base.errors import DeviceError
from .. import alias_library
from ..native import rt

DEFAULT_STREAM = 1  # The legacy one, as both the driver and DLPack number it.
_API_VERSION = 11030  # As IREE 3.14 asks for.


def hal_driver() -> Any:
    with contextlib.suppress(OSError):
        _alias_installed_driver()
    # Without streams, command buffers are graphs. IREE 3.14 cannot export what it allocates on a stream.
    rt.parse_flags("--cuda_use_streams=false", "--cuda_async_allocations=false")
    try:
        return rt.create_hal_driver("cuda")
    finally:
        # A driver reads the flags as it is made, and they belong to the whole process.
        rt.parse_flags("--cuda_use_streams=true", "--cuda_async_allocations=true")


@functools.cache
def _alias_installed_driver() -> None:
    """IREE 3.14 opens only libcuda.so, which containers often lack, or hold as the toolkit's inert stub."""
    alias_library.install("libcuda.so", "cuGetProcAddress", ctypes.CDLL("libcuda.so.1").cuGetProcAddress)


@functools.cache
def _function(name: str) -> Any:
    address, find = ctypes.c_void_p(), ctypes.CDLL("libcuda.so").cuGetProcAddress
    if find(name.encode(), ctypes.byref(address), _API_VERSION, ctypes.c_uint64(0)) or not address.value:
        raise DeviceError(f"the CUDA driver has no {name}\n  try: install a newer driver")
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address.value)


def _call(name: str, argument: Any) -> None:
    if code := _function(name)(argument):
        raise DeviceError(f"{name} failed with CUDA error {code}")


def current_context() -> int | None:
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    return context.value


@contextlib.contextmanager
def using_context(context: int | None) -> Iterator[None]:
    """Leaves the thread with the context that it had, whatever happens inside.

    IREE 3.14 makes a context current when it opens a device, and never again on the caller's threads.
    """
    before = current_context()
    if context != before:
        _call("cuCtxSetCurrent", context)
    try:
        yield
    finally:
        if current_context() != before:
            _call("cuCtxSetCurrent", before)


def wait_for_default_stream() -> None:
    _call("cuStreamSynchronize", DEFAULT_STREAM)
