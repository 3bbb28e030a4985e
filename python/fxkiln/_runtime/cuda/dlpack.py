"""DLPack capsules for CUDA memory, which say where a tensor lies without touching it."""

import ctypes
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._base import dtypes
from ..lifetime import keep_forever

CUDA = 2
# DLPack's type codes, by the letters that a dtype's name starts with.
_CODES = {"i": 0, "u": 1, "f": 2, "bf": 4, "bool": 6}
_NAME = b"dltensor"


class _ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(_ManagedTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _code(dtype: str) -> int:
    return _CODES[dtype.rstrip("0123456789")]


_DTYPES = {(_code(name), 8 * kind.itemsize, 1): name for name, kind in dtypes.NUMPY.items()}


@dataclass(frozen=True)
class Description:
    """`strides` are in bytes, and None for a dense tensor."""

    address: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


def describe(capsule: Any) -> Description:
    """The capsule stays unused, and keeps the memory alive for as long as it lives itself."""
    tensor = _contents(capsule, _NAME).contents
    kind = tensor.code, tensor.bits, tensor.lanes
    dtype = _DTYPES.get(kind, f"DLPack's type {kind}")
    shape = tuple(tensor.shape[: tensor.rank])
    strides = tuple(n * tensor.bits // 8 for n in tensor.strides[: tensor.rank]) if tensor.strides else None
    dense = tensor.bits // 8
    for size, stride in zip(reversed(shape), reversed(strides or ()), strict=False):
        if size > 1 and stride != dense:
            return Description(tensor.data + tensor.byte_offset, dtype, shape, strides)
        dense *= size
    return Description(tensor.data + tensor.byte_offset, dtype, shape, None)


@dataclass
class _Elements:
    __array_interface__: dict[str, Any]
    owner: object


def export(address: int, shape: tuple[int, ...], dtype: str, device_index: int, owner: object) -> Any:
    """A capsule that keeps `owner` alive. NumPy makes it, since its deleter is safe on any thread."""
    words = np.dtype(f"u{dtypes.NUMPY[dtype].itemsize}").str
    interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": words}
    capsule = np.asarray(_Elements(interface, owner)).__dlpack__()
    tensor = _contents(capsule, _NAME).contents
    tensor.device_type, tensor.device_index, tensor.code = CUDA, device_index, _code(dtype)
    return capsule


# IREE 3.14 reads the deleter whenever it drops a buffer, on any thread, so one tensor that has none lasts
# forever.
_length = ctypes.c_int64()
_unowned = _ManagedTensor(0, CUDA, 0, 1, _code("u8"), 8, 1, ctypes.pointer(_length))
keep_forever(_unowned)
_importing = threading.Lock()


def import_unowned(hal_device: Any, address: int, length: int) -> Any:
    """An IREE buffer over memory that the caller keeps alive whenever the device may use the buffer."""
    with _importing:
        _unowned.data, _length.value = address, length
        capsule = _new_capsule(ctypes.addressof(_unowned), _NAME, None)
        return hal_device.from_dlpack_capsule(capsule).get_buffer()
