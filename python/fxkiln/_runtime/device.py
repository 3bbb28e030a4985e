"""An open device, and moving bytes to and from it."""

import contextlib
import ctypes
import functools
import os
from typing import Any

import numpy as np

from .._base.dtypes import TABLE
from .._base.errors import DeviceError
from . import discovery, workers
from .discovery import DeviceInfo
from .lifetime import keep_forever
from .native import rt
from .vulkan import lavapipe

_Memory, _Usage = rt.MemoryType, rt.BufferUsage

ELEMENT_TYPES: dict[str, Any] = {name: getattr(rt.HalElementType, row.hal) for name, row in TABLE.items()}

# What IREE's bindings raise for a failed status.
IREE_ERRORS = (RuntimeError, ValueError, IndexError)

_BYTE = np.dtype(np.uint8)
_HOST_MEMORY = int(_Memory.DEVICE_LOCAL | _Memory.HOST_VISIBLE)
_HOST_USAGE = int(_Usage.DEFAULT | _Usage.MAPPING)
# Without HOST_CACHED, CUDA gives write-combined memory, which is very slow to read.
_STAGING_MEMORY = {
    "cuda": _Memory.HOST_LOCAL | _Memory.DEVICE_VISIBLE | _Memory.HOST_CACHED,
    "vulkan": _Memory.HOST_LOCAL | _Memory.DEVICE_VISIBLE,
}
_STAGING_USAGE = _Usage.TRANSFER | _Usage.MAPPING
# IREE imports memory through the buffer protocol, and a slice of this is the quickest way to offer it.
_ADDRESS_SPACE = memoryview((ctypes.c_uint8 * (1 << 62)).from_address(0))

rt.disable_leak_checker()


def mapped(buffer: Any, count: int, dtype: np.dtype[Any] = _BYTE) -> np.ndarray:
    """A writable flat array over a host-visible buffer, which it keeps alive."""
    if count == 0:
        return np.empty(0, dtype)
    # Only a flat array is safe to take views of: for other ranks IREE 3.14 ties the buffer's life to a view.
    array: np.ndarray = buffer.map().asarray((count,), dtype)
    return array


@functools.cache
def _host_allocator() -> Any:
    keep_forever(device := rt.create_hal_driver("local-sync").create_default_device())
    return device.allocator


def borrow_on_host(address: int, length: int) -> Any:
    """A buffer that a module's host program can read, whatever its device."""
    memory = _ADDRESS_SPACE[address : address + length]
    return _host_allocator().import_host_allocation(memory, _HOST_MEMORY, _HOST_USAGE)


@functools.cache
def _nowhere() -> Any:
    """A buffer with no memory behind it, long enough for any view: IREE 3.14 checks that a view fits."""
    return borrow_on_host(64, len(_ADDRESS_SPACE) - 64)


class Device:
    def __init__(self, info: DeviceInfo, threads: int) -> None:
        self.info = info
        self.threads = threads
        self.is_host = info.kind == "cpu"
        self.process = os.getpid()
        try:
            self.hal = self._open()
        except IREE_ERRORS as error:
            raise DeviceError(f"cannot open {info.name}: {discovery.iree_message(error)}") from error
        self._allocator = self.hal.allocator
        self._nothing = self._allocate(4)
        # Results point into the device's memory pools without holding a reference to it.
        keep_forever(self)

    def _open(self) -> Any:
        if not self.is_host:
            is_software = self.info.facts.get("driver") == "llvmpipe"
            with lavapipe.lowering_pollers() if is_software else contextlib.nullcontext():
                return discovery.gpu_driver(self.info.kind).create_device(self.info.handle)
        if self.threads == 1:
            return rt.create_hal_driver("local-sync").create_default_device()
        return workers.threaded_device(self.threads)

    def current(self) -> contextlib.AbstractContextManager[None]:
        """Inside, this thread may load and free things on the device."""
        return contextlib.nullcontext()

    def dispose(self, owners: list[Any] | dict[str, Any]) -> None:
        """Empties `owners` now, if the device is particular about how its memory is freed."""

    def release_idle_memory(self) -> None:
        """Frees what is being kept for later calls."""

    def adopt(self, view: Any) -> Any:
        """What a DeviceTensor holds on to."""
        return view

    def invoke(self, context: Any, function: Any, arguments: Any, results: Any) -> None:
        if self.is_host and self.threads > 1:
            workers.invoke_and_wait(context, function, arguments, results)
        else:
            context.invoke(function, arguments, results)

    def _allocate(self, length: int, memory: Any = _Memory.DEVICE_LOCAL, usage: Any = _Usage.DEFAULT) -> Any:
        # GPU kernels may address memory in whole words.
        return self._allocator.allocate_buffer(memory, usage, max(length + -length % 4, 4))

    def allocate_staging(self, length: int) -> tuple[Any, np.ndarray]:
        """Host memory that a GPU can copy to and from, and its bytes."""
        buffer = self._allocator.allocate_buffer(_STAGING_MEMORY[self.info.kind], _STAGING_USAGE, length)
        return buffer, mapped(buffer, length)

    def _copy(self, source: Any, target: Any) -> None:
        done = self.hal.create_semaphore(0)
        self.hal.queue_copy(source, target, [], [(done, 1)])
        done.wait(1)

    def placeholder(self, shape: tuple[int, ...], dtype: str) -> Any:
        """A view of the right shape for a tensor that is empty or never read. It needs no memory."""
        return rt.HalBufferView(self._nothing if 0 in shape else _nowhere(), shape, ELEMENT_TYPES[dtype])

    def borrow(self, address: int, length: int, shape: tuple[int, ...], dtype: str) -> Any:
        """A view of host memory that the caller keeps alive while the view is in use."""
        if length == 0:
            return self.placeholder(shape, dtype)
        memory = _ADDRESS_SPACE[address : address + length]
        buffer = self._allocator.import_host_allocation(memory, _HOST_MEMORY, _HOST_USAGE)
        return rt.HalBufferView(buffer, shape, ELEMENT_TYPES[dtype])

    def upload(self, data: np.ndarray, shape: tuple[int, ...], dtype: str) -> Any:
        """A new view that holds a copy of the bytes in `data`."""
        if self.is_host:
            buffer = self._allocate(data.size, _HOST_MEMORY, _HOST_USAGE)
        else:
            buffer = self._allocate(data.size)
        self.write(buffer, data)
        return rt.HalBufferView(buffer, shape, ELEMENT_TYPES[dtype])

    def write(self, buffer: Any, data: np.ndarray) -> None:
        if self.is_host:
            mapped(buffer, data.size)[:] = data
        elif data.size:
            staging, staged = self.allocate_staging(data.size)
            staged[:] = data
            self._copy(staging, buffer)

    def read(self, view: Any, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        """The elements of `view`, flat: its own memory on the CPU, and a copy from any other device."""
        if self.is_host or count == 0:
            return mapped(view, count, dtype)
        # IREE 3.14's direct transfer imports the destination, which Vulkan refuses unless it is page-aligned.
        source = view.get_buffer()
        staging, staged = self.allocate_staging(source.byte_length())
        self._copy(source, staging)
        return staged[: count * dtype.itemsize].view(dtype).copy()
