"""One entry point of a loaded module: checks a call, makes it, and shapes its results."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import numpy as np

from .._errors import CallError, DeviceError
from .._signature import Input, Signature
from . import dtypes, sizes, trees
from .device import IREE_ERRORS
from .discovery import iree_message
from .operands import NUMPY, TORCH, TORCH_CUDA, Operand, Staging, check_no_overlap
from .session import Session
from .tensors import DeviceTensor, is_torch, to_torch

_REMEMBERED_SIZES = 256


class Function:
    """Call it with the source's arguments, by position or by name."""

    def __init__(self, session: Session, name: str, *, prefer_torch: bool) -> None:
        self.name = name
        self.signature: Signature = session.program.manifest.entry_points[name]
        self._session = session
        self._device = session.device
        self._default_kind = TORCH if prefer_torch else NUMPY
        inputs = self.signature.inputs
        self._operands = [Operand(spec) if spec.kind == "tensor" else None for spec in inputs]
        self._tensors = [operand for operand in self._operands if operand]
        self._dynamic = [operand for operand in self._tensors if operand.is_dynamic]
        self._mutated = [position for position, spec in enumerate(inputs) if spec.mutated]
        self._is_flat = all(child.kind == "leaf" for child in self.signature.input_tree.children)
        self._result_count = sum(output.kind == "tensor" for output in self.signature.outputs)
        self._plans: dict[tuple[Any, ...], list[Any]] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        if kwargs or not self._is_flat or len(args) != len(self._operands):
            leaves = trees.bind(self.signature.input_tree, args, kwargs)
        with self._session.lock:
            self._session.prepare()
            staging = Staging()
            try:
                results = self._run(leaves, staging)
            except IREE_ERRORS as error:
                raise DeviceError(
                    f"the call failed on {self._device.info.name}: {iree_message(error)}"
                ) from error
            finally:
                if staging.alive:
                    for operand in self._tensors:
                        operand.strided = None
        return trees.build(self.signature.output_tree, iter(results))

    def _run(self, leaves: Sequence[Any], staging: Staging) -> list[Any]:
        arguments, integers = self._bind(leaves, staging)
        key = (*integers, *[operand.shape for operand in self._dynamic])
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plan(key, integers)
        if self._mutated:
            check_no_overlap(self._tensors)
        if self._device.info.kind == "cuda":
            _wait_for_torch(self._device.info.index)

        views = self._session.invoke(self.name, arguments, self._result_count)

        for write_back in staging.write_backs:
            write_back()
        if self._mutated and staging.kind >= TORCH:
            _mark_written([leaves[position] for position in self._mutated])
        return self._results(views, plan, leaves, self._default_kind if staging.kind < 0 else staging.kind)

    def _bind(self, leaves: Sequence[Any], staging: Staging) -> tuple[Any, list[int]]:
        device = self._session.device
        if device is not self._device:
            self._device = device
            for stale in self._tensors:
                stale.forget()
        in_place = device.is_host
        torch = sys.modules.get("torch")
        torch_types = (torch.Tensor, torch.nn.Parameter) if in_place and hasattr(torch, "nn") else ()  # type: ignore[union-attr]
        arguments = rt.VmVariantList(len(leaves))
        push = arguments.push_ref
        integers: list[int] = []
        kind = -1
        for spec, operand, value in zip(self.signature.inputs, self._operands, leaves, strict=True):
            if operand is None:
                if spec.kind == "int":
                    integers.append(_integer(spec, value))
                    arguments.push_int(integers[-1])
                else:
                    _check_constant(spec, value)
                continue
            ref = None
            if type(value) in torch_types:
                ref, kind = operand.bind_torch(value, device), TORCH
            elif in_place and type(value) is np.ndarray:
                ref, kind = operand.bind_numpy(value, device), max(kind, NUMPY)
            push(operand.bind(value, device, staging) if ref is None else ref)
        staging.kind = max(staging.kind, kind)
        return arguments, integers

    def _plan(self, key: tuple[Any, ...], integers: Sequence[int]) -> list[Any]:
        """Checks the sizes of a call, and gives each result's shape, or its value if it is no tensor."""
        facts: list[sizes.Fact] = []
        for operand in self._dynamic:
            assert operand.shape is not None
            for axis, (size, actual) in enumerate(zip(operand.type.shape, operand.shape, strict=True)):
                if isinstance(size, str):
                    facts.append((f"{operand.name}.shape[{axis}]", size, actual))
        specs = [spec for spec in self.signature.inputs if spec.kind == "int"]
        facts += [
            (spec.name, spec.value, actual)
            for spec, actual in zip(specs, integers, strict=True)
            if spec.value is not None
        ]
        symbols = sizes.solve(self.signature, facts)

        plan: list[Any] = []
        for output in self.signature.outputs:
            if output.type is not None and output.kind == "tensor":
                shape = tuple(int(sizes.evaluate(size, symbols)) for size in output.type.shape)
                if any(size < 0 for size in shape):
                    raise CallError(f"these sizes would give a result of shape {list(shape)}")
                plan.append(shape)
            else:
                plan.append(
                    sizes.evaluate(output.value, symbols) if output.kind == "scalar" else output.value
                )
        if len(self._plans) >= _REMEMBERED_SIZES:
            self._plans.clear()
        self._plans[key] = plan
        return plan

    def _results(self, views: Any, plan: Sequence[Any], leaves: Sequence[Any], kind: int) -> list[Any]:
        results: list[Any] = []
        position = -1
        for output, planned in zip(self.signature.outputs, plan, strict=True):
            if output.kind != "tensor" or output.type is None:
                results.append(planned)
                continue
            position += 1
            if output.alias is not None:
                results.append(leaves[output.alias])
                continue
            view = views.get_as_object(position, rt.HalBufferView)
            dtype, count = dtypes.NUMPY[output.type.dtype], math.prod(planned)
            if view.byte_length != count * dtype.itemsize:
                raise DeviceError(
                    f"result {position} has shape {view.shape}, but should have {list(planned)}"
                )
            if kind <= TORCH:
                array = self._device.read(view, count, dtype).reshape(planned)
                results.append(to_torch(array) if kind == TORCH else array)
            else:
                tensor = DeviceTensor(self._device, view, planned, output.type.dtype)
                results.append(sys.modules["torch"].from_dlpack(tensor) if kind == TORCH_CUDA else tensor)
        return results

    def __repr__(self) -> str:
        return f"<fxkiln entry point {self.name}({dtypes.spell_names(self.signature.input_tree.keys)})>"


def _integer(spec: Input, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise CallError(f"{spec.name}: expected an int, got {type(value).__name__}") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise CallError(f"{spec.name}: {number} does not fit in 64 bits")
    return number


def _check_constant(spec: Input, value: Any) -> None:
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, int | float) and isinstance(spec.value, int | float):
        same = plain == spec.value or (plain != plain and spec.value != spec.value)
    else:
        # A saved module holds only the repr of a constant that is not plain data.
        same = repr(plain) in (repr(spec.value), spec.value)
    if not same:
        raise CallError(f"{spec.name} was fixed at {spec.value!r} when the graph was traced, got {value!r}")


def _wait_for_torch(index: int) -> None:
    """Work that torch has queued may still write an argument, or read memory that a result will reuse."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.current_stream(index).synchronize()


def _mark_written(values: Sequence[Any]) -> None:
    """Lets autograd notice the update, as it would an in-place operation."""
    if tensors := [value for value in values if is_torch(value)]:
        sys.modules["torch"].autograd.graph.increment_version(tensors)
