"""An open CUDA device, which any thread may use."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

import numpy as np

from ..device import ELEMENT_TYPES, Device
from ..discovery import DeviceInfo
from ..native import rt
from . import dlpack, driver
from .memory import Memory, Pool, capacity_for

# Larger transfers go in pieces, since locked pages are slow to get and are taken from the whole machine.
_STAGING_BYTES = 16 << 20


class CudaDevice(Device):
    """Its tensors are `Memory` from a pool, not IREE's views."""

    def __init__(self, info: DeviceInfo) -> None:
        with driver.using_context(driver.current_context()):
            super().__init__(info, 0)
            self._context = driver.current_context()
        self.pool = Pool(self)
        self._transferring = threading.Lock()
        self._staging: tuple[Any, np.ndarray] = None, np.empty(0, np.uint8)
        self._abandoned: list[Any] | None = None
        atexit.register(self._abandon)
        os.register_at_fork(after_in_child=self._abandon)

    def current(self) -> contextlib.AbstractContextManager[None]:
        return driver.using_context(self._context)

    def dispose(self, owners: list[Any] | dict[str, Any]) -> None:
        """Memory is freed under its context, or not at all where the driver may be gone."""
        if self._abandoned is None:
            with self.current():
                owners.clear()
        else:
            self._abandoned.append(owners.copy())

    def _abandon(self) -> None:
        self._abandoned = self._abandoned or []

    def release_idle_memory(self) -> None:
        self.pool.release_idle()

    def invoke(self, context: Any, function: Any, arguments: Any, results: Any) -> None:
        with self.current():
            try:
                context.invoke(function, arguments, results)
            finally:
                del context  # Or an error's traceback could be the last to hold the module's memory.

    def allocate(self, capacity: int) -> tuple[int, Any]:
        with self.current():
            buffer = self._allocate(capacity)
        return self._address_of(buffer), buffer

    def _address_of(self, buffer: Any) -> int:
        view = rt.HalBufferView(buffer, (0,), ELEMENT_TYPES["u8"])
        return dlpack.describe(self.hal.create_dlpack_capsule(view, dlpack.CUDA, self.info.index)).address

    def adopt(self, view: Any) -> Memory:
        if isinstance(view, Memory):
            return view
        owners = [view]
        return Memory(self._address_of(view.get_buffer()), view.byte_length, lambda _: self.dispose(owners))

    def wait_for_other_libraries(self) -> None:
        """What they have queued may still write an argument, or read a result whose memory is reused."""
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            torch.cuda.current_stream(self.info.index).synchronize()
        with self.current():
            driver.wait_for_default_stream()

    def buffer_at(self, address: int, length: int) -> Any:
        """Owns nothing. Modules from fxkiln 0.1.0 ask for whole words, though their kernels need none."""
        return dlpack.import_unowned(self.hal, address, max(length + -length % 4, 4))

    def view_at(self, address: int, length: int, shape: tuple[int, ...], dtype: str) -> Any:
        return rt.HalBufferView(self.buffer_at(address, length), shape, ELEMENT_TYPES[dtype])

    def upload(self, data: np.ndarray, shape: tuple[int, ...], dtype: str) -> Memory:
        memory = self.pool.take(data.size)
        self.write(memory, data)
        return memory

    def write(self, buffer: Any, data: np.ndarray) -> None:
        self._transfer(buffer, data, to_device=True)

    def read(self, view: Any, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        array = np.empty(count, dtype)
        source = view if isinstance(view, Memory) else view.get_buffer()
        self._transfer(source, array.view(np.uint8), to_device=False)
        return array

    def _transfer(self, buffer: Any, data: np.ndarray, *, to_device: bool) -> None:
        if isinstance(buffer, Memory):
            if buffer.is_shared:
                self.pool.wait_for_other_libraries()
            buffer = self.buffer_at(buffer.address, buffer.length)
        with self._transferring, self.current():
            if self._staging[1].size < (wanted := min(data.size, _STAGING_BYTES)):
                self._staging = self.allocate_staging(capacity_for(wanted))
            staging, staged = self._staging
            for start in range(0, data.size, _STAGING_BYTES):
                piece = data[start : start + _STAGING_BYTES]
                # With room for a binding table, IREE 3.14 does not make a graph of this one copy.
                commands = rt.HalCommandBuffer(self.hal, binding_capacity=1)
                if to_device:
                    staged[: piece.size] = piece
                    commands.copy(staging, buffer, 0, start, piece.size, end=True)
                    self.execute(commands)
                else:
                    commands.copy(buffer, staging, start, 0, piece.size, end=True)
                    self.execute(commands)
                    piece[:] = staged[: piece.size]

    def execute(self, commands: Any) -> None:
        done = self.hal.create_semaphore(0)
        try:
            self.hal.queue_execute(commands, [], [(done, 1)])
        except KeyboardInterrupt:
            done.wait(1)  # The commands were queued, and read staging memory that the next call will write.
            raise
        done.wait(1)
