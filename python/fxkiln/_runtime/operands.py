"""Checks one tensor argument and gets it to the device, without a copy where that is possible."""

import ctypes
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._base import dtypes
from .._base.errors import CallError
from .._base.signature import Input, TensorType
from .device import Device
from .tensors import DeviceTensor, as_array, as_bytes, dense, is_dense, is_torch

# The kinds of result, in order of precedence.
NUMPY, TORCH, TORCH_CUDA, DEVICE = range(4)

_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


@dataclass(slots=True)
class Staging:
    """What one call must hold on to, and do afterwards, for arguments that left the fast path."""

    is_used: bool = False
    kind: int = -1
    is_shared: bool = False  # Whether another library may have queued work on an argument.
    alive: list[Any] = field(default_factory=list)
    write_backs: list[Callable[[], None]] = field(default_factory=list)


class Operand:
    """One tensor parameter of an entry point. Remembers the last argument, which often comes again."""

    def __init__(self, spec: Input) -> None:
        assert spec.type is not None
        self.name = spec.name
        self.type = spec.type
        self.mutated = spec.mutated
        self.used = spec.used or spec.mutated
        self._fixed_sizes = [(n, size) for n, size in enumerate(spec.type.shape) if isinstance(size, int)]
        self.is_dynamic = len(self._fixed_sizes) < len(spec.type.shape)
        self.numpy_dtype = dtypes.NUMPY[spec.type.dtype]
        self.itemsize = self.numpy_dtype.itemsize
        self.torch_dtype: Any = None
        self.shape: tuple[int, ...] | None = None
        # Where the argument lies: `strided` if it was copied, and otherwise from `address` to `end`.
        self.address = 0
        self.end = 0
        self.strided: np.ndarray | None = None
        self.ref: Any = None

    def forget(self) -> None:
        self.shape, self.address, self.end, self.strided, self.ref = None, 0, 0, None, None

    def bind_torch(self, tensor: Any, device: Device) -> Any:
        """The reference for a tensor that the CPU can use in place, or None."""
        try:
            if tensor.dtype is not self.torch_dtype:
                return None
            if not self.used:
                return self._stand_in(tensor.shape, device)
            if tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg():
                address, shape = tensor.data_ptr(), tensor.shape
                if address == self.address and shape == self.shape:
                    return self.ref
                if address and not address % self.itemsize:
                    return self._borrow(address, tuple(shape), device)
        except RuntimeError:
            pass  # Sparse, nested or without storage: `bind` says which.
        return None

    def bind_numpy(self, array: np.ndarray, device: Device) -> Any:
        if array.dtype != self.numpy_dtype:
            return None
        if not self.used:
            return self._stand_in(array.shape, device) if self.type.shape else None
        try:
            # Several times quicker than `array.ctypes`, but only for a writable, dense array with elements.
            address = ctypes.addressof(_first_byte(array))
        except (TypeError, ValueError):
            if not array.flags.c_contiguous or self.mutated:
                return None
            address = array.ctypes.data
        if address == self.address and array.shape == self.shape:
            return self.ref
        return None if address % self.itemsize else self._borrow(address, array.shape, device)

    def _borrow(self, address: int, shape: tuple[int, ...], device: Device) -> Any:
        """A view holds an address and a shape and owns nothing, so it also fits whatever lies there later."""
        if shape != self.shape:
            self._check(self.type.dtype, shape)
        length = math.prod(shape) * self.itemsize
        self.ref = device.borrow(address, length, shape, self.type.dtype).ref
        self.shape, self.address, self.end = shape, address, address + length
        return self.ref

    def _stand_in(self, shape: tuple[Any, ...], device: Device) -> Any:
        """For an argument that is never read, as most of a backward graph's may be."""
        if shape != self.shape or self.ref is None:
            self._check(self.type.dtype, shape)
            self.shape, self.ref = tuple(shape), device.placeholder(shape, self.type.dtype).ref
        return self.ref

    def bind(self, value: Any, device: Device, staging: Staging) -> Any:
        """The reference for any argument at all. Raises CallError if it does not fit."""
        if not self.used and not self.is_dynamic and (value is None or not self.type.shape):
            # A dump may not state the type of an input that it never reads, and then that is 0-d.
            return self._stand_in(self.type.shape, device)
        self.forget()
        return self._bind_tensor(value, device, staging)

    def _bind_tensor(self, value: Any, device: Device, staging: Staging) -> Any:
        if isinstance(value, DeviceTensor):
            staging.kind = DEVICE
            if not device.is_host and value._device is device:
                self._check(value._dtype, value.shape)
                # Device tensors never share memory with each other, so identity stands for an address.
                self.shape, self.address, self.end = value.shape, -id(value), 1 - id(value)
                return value._view
        elif is_torch(value):
            staging.kind = max(staging.kind, TORCH)
            self.torch_dtype = getattr(sys.modules["torch"], dtypes.LONG_NAMES[self.type.dtype])
            if not value.is_cpu:
                raise CallError(
                    f"{self.name}: the tensor is on {value.device} and the module on {device.info.name}"
                )
        elif not isinstance(value, int | float):
            staging.kind = max(staging.kind, NUMPY)
        return self._bind_host(value, device, staging)

    def _bind_host(self, value: Any, device: Device, staging: Staging) -> Any:
        array = self._array(value)
        self._check(dtypes.name_of(array.dtype), array.shape)
        if not self.used:
            return self._stand_in(array.shape, device)
        if self.mutated:
            self._check_writable(value, array)
        if device.is_host and is_dense(array):
            staging.alive.append(array)
            return self._borrow(array.ctypes.data, array.shape, device)
        self.shape, self.strided = array.shape, array
        self.address, self.end = np.lib.array_utils.byte_bounds(array) if array.size else (0, 0)
        return self._transfer(array, device, staging)

    def _transfer(self, array: np.ndarray, device: Device, staging: Staging) -> Any:
        """A view of a copy that the device can use."""
        copy = dense(array)
        staging.alive.append(copy)
        if device.is_host:
            view = device.borrow(copy.ctypes.data, copy.nbytes, copy.shape, self.type.dtype)
        else:
            view = device.upload(as_bytes(copy), copy.shape, self.type.dtype)
        if self.mutated:
            staging.write_backs.append(
                lambda: np.copyto(array, device.read(view, array.size, self.numpy_dtype).reshape(array.shape))
            )
        return view

    def _array(self, value: Any) -> np.ndarray:
        if isinstance(value, int | float) and not self.type.shape and not self.mutated:
            is_float = self.type.dtype in dtypes.FLOATS
            if is_float or (
                isinstance(value, int) and isinstance(value, bool) == (self.type.dtype == "bool")
            ):
                try:
                    return np.array(value, self.numpy_dtype)
                except OverflowError:
                    raise CallError(f"{self.name}: {value} does not fit in {self.type.dtype}") from None
        try:
            return as_array(value)
        except TypeError as error:
            raise CallError(f"{self.name} is {dtypes.spell(self.type)}: {error}") from error

    def _check(self, dtype: str, shape: Sequence[int]) -> None:
        fits = dtype == self.type.dtype and len(shape) == len(self.type.shape)
        for axis, size in self._fixed_sizes:
            fits = fits and shape[axis] == size
        if not fits:
            got = dtypes.spell(TensorType(dtype, tuple(shape)))
            raise CallError(f"{self.name}: expected {dtypes.spell(self.type)}, got {got}")

    def _check_writable(self, value: Any, array: np.ndarray) -> None:
        elsewhere = isinstance(value, DeviceTensor) and not value._device.is_host
        a_copy = elsewhere or isinstance(value, np.generic) or (is_torch(value) and value.is_neg())
        if a_copy or not array.flags.writeable:
            raise CallError(
                f"{self.name} is updated in place, and this {type(value).__name__} cannot be written"
            )
        self._check_distinct_elements(array.shape, array.strides, array.itemsize)

    def _check_distinct_elements(self, shape: Sequence[int], strides: Sequence[int], extent: int) -> None:
        if 0 in shape:
            return
        for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape, strict=True)):
            if size > 1 and stride < extent:
                raise CallError(f"{self.name} is updated in place, but several of its elements share memory")
            extent += stride * (size - 1)


def check_no_overlap(operands: Iterable[Operand]) -> None:
    """The graph was made functional on the premise that nothing else sees a mutated input's memory."""
    earlier: list[Operand] = []
    reach = -math.inf
    for operand in sorted(operands, key=operator.attrgetter("address")):
        if operand.end == operand.address:
            continue
        if operand.address >= reach:
            earlier, reach = [operand], operand.end
            continue
        for other in earlier:
            is_exposed = other.end > operand.address and (operand.mutated or other.mutated)
            if is_exposed and _share_memory(operand, other):
                written, read = (operand, other) if operand.mutated else (other, operand)
                raise CallError(
                    f"{written.name} is updated in place and shares memory with {read.name}: pass a copy"
                )
        earlier.append(operand)
        reach = max(reach, operand.end)


def _share_memory(first: Operand, second: Operand) -> bool:
    """For operands whose bounds overlap. Interleaved views, such as two columns, may still be apart."""
    if first.strided is None or second.strided is None:
        return True
    try:
        return bool(np.shares_memory(first.strided, second.strided, max_work=100_000))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
