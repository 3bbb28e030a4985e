"""Builds and calls a module that plain IREE compiled, with no signature, for this machine's CPU."""

from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from ..._base import dtypes
from ..._runtime import discovery
from ..._runtime.device import mapped
from ..._runtime.opening import open_device
from ..._runtime.tensors import as_bytes

HOST_FLAGS = (
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
)


class PlainModule:
    def __init__(self, code: bytes, threads: int) -> None:
        self.device = open_device(discovery.devices("cpu")[0], threads)
        instance = self._instance = rt.VmInstance()
        self._module = rt.VmModule.copy_buffer(instance, code)
        self._context = rt.VmContext(
            instance, [rt.create_hal_module(instance, self.device.hal), self._module]
        )

    def upload(self, array: np.ndarray) -> Any:
        return self.device.upload(as_bytes(array), array.shape, dtypes.name_of(array.dtype))

    def call(self, name: str, views: Sequence[Any]) -> list[Any]:
        arguments, results = rt.VmVariantList(len(views)), rt.VmVariantList(1)
        for view in views:
            arguments.push_ref(view)
        self.device.invoke(self._context, self._module.lookup_function(name), arguments, results)
        return [results.get_as_object(position, rt.HalBufferView) for position in range(len(results))]


def array_of(view: Any) -> np.ndarray:
    dtype = rt.HalElementType.map_to_dtype(view.element_type)
    return mapped(view, view.byte_length // dtype.itemsize, dtype).reshape(view.shape)
