"""Finds where a tensor argument of a CUDA module lies. Nothing is moved until the call is laid out."""

import math
import sys
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import CallError
from ..device import Device
from ..operands import DEVICE, TORCH_CUDA, Operand, Staging
from ..tensors import DeviceTensor, is_torch
from . import dlpack, driver
from .device import CudaDevice
from .layout import VECTOR_BYTES
from .memory import Memory


class CudaOperand(Operand):
    """Binds a tensor that the module reads as `Memory`, or as an array if it is on the host."""

    def _bind_tensor(self, value: Any, device: Device, staging: Staging) -> Any:
        assert isinstance(device, CudaDevice)
        if isinstance(value, DeviceTensor):
            if value._device is device:
                staging.kind = DEVICE
                return self._bind_memory(value._view, value._dtype, value.shape, device, staging)
        elif is_torch(value):
            if value.is_cuda:
                return self._bind_cuda_torch(value, device, staging)
        elif hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] == dlpack.CUDA:
            return self._bind_dlpack(value, device, staging)
        return super()._bind_tensor(value, device, staging)

    def _transfer(self, array: np.ndarray, device: Device, staging: Staging) -> Any:
        return array

    def _bind_memory(
        self, memory: Memory, dtype: str, shape: tuple[int, ...], device: CudaDevice, staging: Staging
    ) -> Any:
        self._check(dtype, shape)
        if not self.used:
            return self._stand_in(shape, device)
        self.shape, self.address, self.end = shape, memory.address, memory.address + memory.length
        staging.is_shared |= memory.is_shared
        return memory

    def _check_index(self, index: int, device: CudaDevice) -> None:
        if index != device.info.index:
            raise CallError(
                f"{self.name}: the tensor is on cuda:{index} and the module on {device.info.name}\n"
                f'  try: load the module with device="cuda:{index}"'
            )

    def _bind_cuda_torch(self, tensor: Any, device: CudaDevice, staging: Staging) -> Any:
        torch = sys.modules["torch"]
        self._check_index(tensor.device.index, device)
        if tensor.layout is not torch.strided or tensor.is_nested:
            raise CallError(f"{self.name}: expected a dense tensor, got a sparse or nested one")
        staging.kind, staging.is_shared = max(staging.kind, TORCH_CUDA), True
        shape, address, dense = tuple(tensor.shape), tensor.data_ptr(), tensor
        length = tensor.numel() * tensor.element_size()
        if self.used and length and not address:
            raise CallError(f"{self.name}: the tensor has no storage")
        if self.used and (not tensor.is_contiguous() or tensor.is_neg() or address % VECTOR_BYTES):
            dense = tensor.detach().clone(memory_format=torch.contiguous_format)
            staging.alive.append(dense)
            if self.mutated:
                self._check_distinct_elements(shape, tensor.stride(), 1)
                staging.write_backs.append(lambda: tensor.detach().copy_(dense))
        memory = Memory(dense.data_ptr(), length)
        bound = self._bind_memory(memory, dtypes.name_of(tensor.dtype), shape, device, staging)
        if dense is not tensor:
            strides = [stride * self.itemsize for stride in tensor.stride()]
            self.address, self.end = self._bounds(address, shape, strides)
        return bound

    def _bind_dlpack(self, value: Any, device: CudaDevice, staging: Staging) -> Any:
        self._check_index(value.__dlpack_device__()[1], device)
        try:
            capsule = value.__dlpack__(stream=driver.DEFAULT_STREAM)
            tensor = dlpack.describe(capsule)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise CallError(f"{self.name}: cannot read this {type(value).__name__}: {error}") from error
        staging.alive.append(capsule)
        staging.kind, staging.is_shared = DEVICE, True
        memory = Memory(tensor.address, math.prod(tensor.shape) * self.itemsize)
        bound = self._bind_memory(memory, tensor.dtype, tensor.shape, device, staging)
        is_usable = tensor.strides is None and tensor.address % VECTOR_BYTES == 0
        return (
            bound
            if is_usable or not self.used or not memory.length
            else self._gather(tensor, device, staging)
        )

    def _gather(self, tensor: dlpack.Description, device: CudaDevice, staging: Staging) -> np.ndarray:
        """A strided or misaligned tensor goes by way of the host: DLPack cannot ask for a dense one."""
        if tensor.strides is not None:
            self.address, self.end = self._bounds(tensor.address, tensor.shape, tensor.strides)
        span = Memory(self.address, self.end - self.address)
        span.is_shared = True
        data = device.read(span, span.length, np.dtype(np.uint8))
        array = np.ndarray(
            tensor.shape, self.numpy_dtype, data, tensor.address - span.address, tensor.strides
        )
        if self.mutated:
            self._check_distinct_elements(array.shape, array.strides, array.itemsize)
            staging.write_backs.append(lambda: device.write(span, data))
        return array

    def _bounds(self, address: int, shape: tuple[int, ...], strides: Any) -> tuple[int, int]:
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return address + below, address + above + self.itemsize
