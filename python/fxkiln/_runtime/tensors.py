"""Conversions between the kinds of tensor that a module takes. Uses torch only if the caller has."""

import math
import sys
from typing import Any

import numpy as np

from .._base import dtypes
from .._base.errors import DeviceError
from .cuda import dlpack
from .device import ELEMENT_TYPES, Device
from .native import rt
from .opening import check_not_forked

DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": dlpack.CUDA, "vulkan": 7}

_BFLOAT16 = dtypes.NUMPY["bf16"]


class DeviceTensor:
    """A dense tensor in a device's memory. A call that takes one returns its results as such."""

    def __init__(self, device: Device, view: Any, shape: tuple[int, ...], dtype: str) -> None:
        self._device = device
        self._view = device.adopt(view)
        self._dtype = dtype
        self.shape = shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.NUMPY[self._dtype]

    @property
    def device(self) -> str:
        return self._device.info.name

    def numpy(self) -> np.ndarray:
        """A copy in host memory."""
        array = self._host_array()
        return array.copy() if self._device.is_host else array

    def _host_array(self) -> np.ndarray:
        check_not_forked(self._device.info.kind)
        return self._device.read(self._view, math.prod(self.shape), self.dtype).reshape(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceTensor cannot become an array without a copy")
        return self.numpy() if dtype is None else self.numpy().astype(dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_DEVICE_TYPES[self._device.info.kind], self._device.info.index

    def __dlpack__(self, **options: Any) -> Any:
        """Calls are synchronous, so the contents are ready on every stream."""
        if self._device.info.kind == "vulkan":
            raise BufferError("Vulkan memory cannot be shared by DLPack; use .numpy()")
        if not self._device.is_host:
            return self._cuda_capsule(options.get("dl_device"), options.get("copy"))
        if self._dtype != "bf16":
            return self._host_array().__dlpack__(**options)
        view = rt.HalBufferView(self._view.get_buffer(), self.shape, ELEMENT_TYPES[self._dtype])
        try:
            return self._device.hal.create_dlpack_capsule(view, *self.__dlpack_device__())
        except (RuntimeError, ValueError) as error:
            raise DeviceError(f"cannot share a tensor on {self.device}: {error}") from error

    def _cuda_capsule(self, destination: tuple[int, int] | None, copy: bool | None) -> Any:
        if destination is not None and tuple(destination) != self.__dlpack_device__():
            if copy is False or destination[0] != DLPACK_DEVICE_TYPES["cpu"]:
                raise BufferError(f"the tensor is on {self.device}; use .numpy() to copy it elsewhere")
            return self.numpy().__dlpack__()
        memory = self._device.upload(as_bytes(self.numpy()), self.shape, self._dtype) if copy else self._view
        memory.is_shared = True
        return dlpack.export(memory.address, self.shape, self._dtype, self._device.info.index, memory)

    def __repr__(self) -> str:
        return f"DeviceTensor({dtypes.spell(dtypes.type_of(self))}, device={self.device!r})"


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> np.ndarray:
    """`value` as a NumPy array that shares its memory if it is on the host. Raises TypeError."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("expected a dense tensor, got a masked array")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if isinstance(value, DeviceTensor):
        return value._host_array()
    try:
        if is_torch(value):
            return _torch_to_array(value)
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
    except (RuntimeError, BufferError, TypeError) as error:
        raise TypeError(f"cannot read this {type(value).__name__}: {error}") from error
    raise TypeError(f"expected a tensor, got {type(value).__name__}")


def _torch_to_array(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu().resolve_neg()
    if tensor.layout is torch.strided and tensor.numel() and not tensor.data_ptr():
        raise RuntimeError("it has no storage")
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array: np.ndarray = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy()
    return array.view(_BFLOAT16) if is_bfloat16 else array


def to_torch(array: np.ndarray) -> Any:
    """Shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype == _BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def is_dense(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative


def dense(array: np.ndarray) -> np.ndarray:
    """`array` itself if a kernel can read it in place, or else a copy that a kernel can."""
    return array if is_dense(array) else np.array(array, array.dtype.newbyteorder("="), order="C")


def as_bytes(array: np.ndarray) -> np.ndarray:
    return dense(array).reshape(-1).view(np.uint8)
