"""One entry point of a module on CUDA."""

import math
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ..function import REMEMBERED_SIZES, Function, Plan
from ..operands import TORCH, TORCH_CUDA, check_no_overlap
from ..session import Session
from ..tensors import DeviceTensor, to_torch
from .device import CudaDevice
from .launcher import Launcher
from .layout import Layout, Slot
from .operands import CudaOperand


class CudaFunction(Function):
    _operand_type = CudaOperand
    _device: CudaDevice

    def __init__(self, session: Session, name: str, launcher: Launcher, *, prefer_torch: bool) -> None:
        super().__init__(session, name, prefer_torch=prefer_torch)
        self._launcher = launcher
        self._read = [position for position, operand in self._operands.items() if operand.used]
        self._layouts: dict[Hashable, Layout] = {}

    def _run(self, leaves: Sequence[Any]) -> list[Any]:
        values, given = self._bind(leaves)
        kind = self._default_kind if given < 0 else given
        sizes, plan = self._plan_for([value for value in values if type(value) is int])
        if self._mutated:
            check_no_overlap(self._operands.values())
        key = (sizes, kind <= TORCH, *[isinstance(values[position], np.ndarray) for position in self._read])
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= REMEMBERED_SIZES:
                self._layouts.clear()
            layout = self._layouts[key] = self._launcher.lay_out(
                self.name, self._slots(values, plan, kind <= TORCH)
            )
        first_result = len(values)
        values += [None] * self._result_count

        with self._device.current():
            if self._staging.is_shared:
                self._device.pool.wait_for_other_libraries()
            views = self._launcher.call(self.name, key, layout, values, is_static=not self.signature.symbols)
            is_recorded = views is None
            results = plan.leaves.copy() if is_recorded else self._results(views, plan, kind)
            del views  # Their memory can be freed only under the device's context.

        for result in plan.tensors if is_recorded else ():
            value = values[first_result + result.view]
            if kind <= TORCH:
                results[result.leaf] = to_torch(value) if kind == TORCH else value
            else:
                results[result.leaf] = DeviceTensor(self._device, value, result.shape, result.dtype)
        for result in plan.tensors if kind == TORCH_CUDA else ():
            results[result.leaf] = sys.modules["torch"].from_dlpack(results[result.leaf].__dlpack__())
        return self._finish(leaves, results, given)

    def _slots(self, values: Sequence[Any], plan: Plan, to_host: bool) -> list[Slot]:
        slots = []
        for position in self._read:
            operand, on_host = self._operands[position], isinstance(values[position], np.ndarray)
            assert operand.shape is not None
            length = math.prod(operand.shape) * operand.itemsize
            slots.append(
                Slot(position, operand.shape, operand.type.dtype, length, on_host, True, operand.mutated)
            )
        return slots + [
            Slot(len(values) + result.view, result.shape, result.dtype, result.length, to_host, False, True)
            for result in (plan.tensors if self._launcher.can_record(self.name) else ())
        ]
