"""CUDA tensors as other libraries would hand them over and take them, on the double."""

import ctypes

import cuda_double
import numpy as np

from fxkiln._base import dtypes
from fxkiln._runtime.cuda import dlpack


def on_device(index, name, *arguments, fetch=False):
    """A driver call under a device's context, which leaves the thread's own as it was."""
    cuda_double.call("cuCtxPushCurrent", cuda_double.fetch("cuDevicePrimaryCtxRetain", index))
    try:
        return (cuda_double.fetch if fetch else cuda_double.call)(name, *arguments)
    finally:
        cuda_double.fetch("cuCtxPopCurrent")


def read(address, shape, dtype, index=0):
    array = np.empty(shape, dtype)
    on_device(index, "cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
    return array


def consume(tensor):
    """Takes a tensor by DLPack. Returns the capsule, and a function that reads the memory behind it."""
    capsule = tensor.__dlpack__()
    seen, index = dlpack.describe(capsule), tensor.__dlpack_device__()[1]
    return capsule, lambda: read(seen.address, seen.shape, dtypes.NUMPY[seen.dtype], index)


class Foreign:
    """`view(array)`, in an allocation of exactly the bytes of `array`. Its upload is queued, not awaited."""

    def __init__(self, array, view=lambda whole: whole, index=0):
        self._whole, self._view, self._index = np.asarray(array).copy(), view, index
        self._start = on_device(index, "cuMemAlloc", self._whole.nbytes, fetch=True)
        on_device(index, "cuMemcpyHtoDAsync", self._start, self._whole.ctypes.data, self._whole.nbytes, 1)

    def whole(self):
        return read(self._start, self._whole.shape, self._whole.dtype, self._index)

    def __dlpack_device__(self):
        return dlpack.CUDA, self._index

    def __dlpack__(self, stream=None):
        part = self._view(self._whole)
        address = self._start + part.ctypes.data - self._whole.ctypes.data
        self._strides = (ctypes.c_int64 * part.ndim)(*(stride // part.itemsize for stride in part.strides))
        capsule = dlpack.export(address, part.shape, dtypes.name_of(part.dtype), self._index, self)
        dlpack._contents(capsule, b"dltensor").contents.strides = self._strides
        return capsule
