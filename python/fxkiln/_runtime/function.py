"""One entry point of a loaded module: checks a call, makes it, and shapes its results."""

import math
import operator
import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from .._base import dtypes, sizes
from .._base.errors import CallError, DeviceError
from .._base.signature import Input, Signature
from . import trees
from .device import IREE_ERRORS, mapped
from .discovery import iree_message
from .native import rt
from .operands import NUMPY, TORCH, Operand, Staging, check_no_overlap
from .overlap import Lanes
from .session import Session
from .tensors import DLPACK_DEVICE_TYPES, DeviceTensor, to_torch

REMEMBERED_SIZES = 256
# The length of a result whose shape only the call finds.
_FROM_DATA = -1
# DLPack is the quickest way to torch, but IREE 3.14's views do not tell the other types from signed integers.
_DLPACK_DTYPES = dtypes.FLOATS | {"i8", "i16", "i32", "i64"}


class _Result(NamedTuple):
    """A tensor that the module allocates: its place among the results, and among the returned views."""

    leaf: int
    view: int
    shape: tuple[int, ...]
    dtype: str
    numpy_dtype: np.dtype[Any]
    elements: int
    length: int


class Plan(NamedTuple):
    """The results for one set of sizes. `leaves` holds those that are not tensors."""

    leaves: list[Any]
    tensors: list[_Result]


class Function:
    """Call it with the source's arguments, by position or by name."""

    _operand_type: type[Operand] = Operand
    lanes: Lanes | None = None  # Where a call can go while this function's session is busy.

    def __init__(self, session: Session, name: str, *, prefer_torch: bool) -> None:
        self.name = name
        self.signature: Signature = session.program.manifest.entry_points[name]
        self._session = session
        self._device = session.device
        self._default_kind = TORCH if prefer_torch else NUMPY
        inputs, outputs = list(enumerate(self.signature.inputs)), self.signature.outputs
        self._operands = {n: self._operand_type(spec) for n, spec in inputs if spec.kind == "tensor"}
        self._scalars = [(n, spec) for n, spec in inputs if spec.kind != "tensor"]
        self._dynamic = [operand for operand in self._operands.values() if operand.is_dynamic]
        self._mutated = [n for n, spec in inputs if spec.mutated]
        is_flat = all(child.kind == "leaf" for child in self.signature.input_tree.children)
        self._flat_count = len(inputs) if is_flat else -1
        self._aliases = [(n, output.alias) for n, output in enumerate(outputs) if output.alias is not None]
        self._result_count = sum(output.kind == "tensor" for output in outputs)
        self._torch_types: tuple[type, ...] = ()
        self._staging = Staging()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        # What the last call passed to the module. The same memory, shapes and integers need no new checks.
        self._last_bound: list[Any] | None = None
        self._last_checked: tuple[Any, Plan]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        if kwargs or len(args) != self._flat_count:
            leaves = trees.bind(self.signature.input_tree, args, kwargs)
        return trees.build(self.signature.output_tree, iter(self.call_flat(leaves)))

    def call_flat(self, leaves: Sequence[Any]) -> list[Any]:
        """Takes and gives the leaves that the signature lists."""
        lane = (self._session.callers and self.lanes and self.lanes.least_busy(self.name)) or self
        callers, caller = lane._session.callers, get_ident()
        try:
            callers.add(caller)
            return lane._call_in_turn(leaves)
        finally:
            callers.discard(caller)

    def _call_and_keep(self, leaves: Sequence[Any]) -> Callable[[], object]:
        """Makes a call for its updates alone. Returns what makes it again, without binding `leaves` anew."""
        session = self._session
        with session.lock:
            self._last_bound = None
            self._call_in_turn(leaves)
            device, arguments = self._device, None if self._last_bound is None else self._last_checked[0]

        def again() -> object:
            with session.lock:
                session.prepare()
                if arguments is None or session.device is not device:
                    return self._call_in_turn(leaves)
                return session.invoke(self.name, arguments, self._result_count)

        return again

    def _call_in_turn(self, leaves: Sequence[Any]) -> list[Any]:
        session = self._session
        with session.lock:
            session.prepare()
            if session.device is not self._device:
                self._device = session.device
                for operand in self._operands.values():
                    operand.forget()
            try:
                return self._run(leaves)
            except IREE_ERRORS as error:
                raise DeviceError(
                    f"the call failed on {self._device.info.name}: {iree_message(error)}"
                ) from error
            finally:
                if self._staging.is_used:
                    self._staging = Staging()
                    for operand in self._operands.values():
                        operand.strided = None

    def _run(self, leaves: Sequence[Any]) -> list[Any]:
        staging = self._staging
        bound, kind = self._bind(leaves)
        if bound == self._last_bound:
            arguments, plan = self._last_checked
        else:
            arguments, plan = self._check(bound)
            # Staged arguments own memory, which must not outlast the call.
            if not staging.is_used:
                self._last_bound, self._last_checked = bound, (arguments, plan)
        views = self._session.invoke(self.name, arguments, self._result_count)
        return self._finish(
            leaves, self._results(views, plan, self._default_kind if kind < 0 else kind), kind
        )

    def _finish(self, leaves: Sequence[Any], results: list[Any], kind: int) -> list[Any]:
        """Completes the updates of arguments, and puts those that are also results in their places."""
        for write_back in self._staging.write_backs:
            write_back()
        if self._mutated and kind >= TORCH:
            _mark_written(leaves, self._mutated)
        for position, argument in self._aliases:
            results[position] = leaves[argument]
        return results

    def _bind(self, leaves: Sequence[Any]) -> tuple[list[Any], int]:
        """A view, an integer or None for each leaf, and the kind of result that they call for."""
        device, torch_types = self._device, self._torch_types
        bound = list(leaves)
        kind = -1
        for position, operand in self._operands.items():
            value = leaves[position]
            form = type(value)
            if form in torch_types:
                ref, given = operand.bind_torch(value, device), TORCH
            elif form is np.ndarray and device.is_host:
                ref, given = operand.bind_numpy(value, device), NUMPY
            else:
                ref = None
            if ref is None:
                self._staging.is_used = True
                ref, given = operand.bind(value, device, self._staging), self._staging.kind
                if given == TORCH and device.is_host:
                    self._torch_types = sys.modules["torch"].Tensor, sys.modules["torch"].nn.Parameter
            bound[position] = ref
            if given > kind:
                kind = given
        for position, spec in self._scalars:
            if spec.kind == "int":
                bound[position] = _integer(spec, leaves[position])
            else:
                _check_constant(spec, leaves[position])
                bound[position] = None
        return bound, kind

    def _check(self, bound: Sequence[Any]) -> tuple[Any, Plan]:
        """Checks the arguments against each other, and lists them for IREE."""
        arguments = rt.VmVariantList(len(bound))
        integers = []
        for item in bound:
            if type(item) is int:
                integers.append(item)
                arguments.push_int(item)
            elif item is not None:
                arguments.push_ref(item)
        _, plan = self._plan_for(integers)
        if self._mutated:
            check_no_overlap(self._operands.values())
        return arguments, plan

    def _plan_for(self, integers: Sequence[int]) -> tuple[tuple[Any, ...], Plan]:
        """The sizes of the call that has just been bound, and its results."""
        key = (*integers, *[operand.shape for operand in self._dynamic])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) >= REMEMBERED_SIZES:
                self._plans.clear()
            plan = self._plans[key] = self._plan(self._solve(integers))
        return key, plan

    def _solve(self, integers: Sequence[int]) -> dict[str, int]:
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
        return sizes.solve(self.signature, facts)

    def _plan(self, symbols: dict[str, int]) -> Plan:
        plan, view = Plan([], []), -1
        for leaf, output in enumerate(self.signature.outputs):
            is_scalar = output.kind == "scalar"
            plan.leaves.append(sizes.evaluate(output.value, symbols) if is_scalar else output.value)
            if output.kind != "tensor" or output.type is None:
                continue
            view += 1
            is_known = all(sizes.symbols_in(size) <= symbols.keys() for size in output.type.shape)
            shape = tuple(int(sizes.evaluate(size, symbols)) for size in output.type.shape if is_known)
            if any(size < 0 for size in shape):
                raise CallError(f"these sizes would give a result of shape {list(shape)}")
            if output.alias is None:
                name, count = output.type.dtype, math.prod(shape)
                dtype = dtypes.NUMPY[name]
                length = count * dtype.itemsize if is_known else _FROM_DATA
                plan.tensors.append(_Result(leaf, view, shape, name, dtype, count, length))
        return plan

    def _results(self, views: Any, plan: Plan, kind: int) -> list[Any]:
        results, device = plan.leaves.copy(), self._device
        read = mapped if device.is_host else device.read
        for leaf, position, shape, dtype, numpy_dtype, elements, length in plan.tensors:
            view = views.get_as_object(position, rt.HalBufferView)
            if length == _FROM_DATA:
                shape, elements = tuple(view.shape), math.prod(view.shape)
            elif view.byte_length != length:
                raise DeviceError(f"result {position} has shape {view.shape}, but should have {list(shape)}")
            if kind == TORCH and device.is_host and elements and dtype in _DLPACK_DTYPES:
                capsule = device.hal.create_dlpack_capsule(view, DLPACK_DEVICE_TYPES["cpu"], 0)
                results[leaf] = sys.modules["torch"].from_dlpack(capsule)
            elif kind <= TORCH:
                array = read(view, elements, numpy_dtype).reshape(shape)
                results[leaf] = to_torch(array) if kind == TORCH else array
            else:
                results[leaf] = DeviceTensor(device, view, shape, dtype)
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
    if value is spec.value:
        return
    plain = value.item() if isinstance(value, np.generic) else value
    if isinstance(plain, int | float) and isinstance(spec.value, int | float):
        same = plain == spec.value or (plain != plain and spec.value != spec.value)
    else:
        # A saved module holds only the repr of a constant that is not plain data.
        same = repr(plain) in (repr(spec.value), spec.value)
    if not same:
        raise CallError(f"{spec.name} was fixed at {spec.value!r} when the graph was traced, got {value!r}")


def _mark_written(leaves: Sequence[Any], positions: Sequence[int]) -> None:
    """Lets autograd notice the update, as it would an in-place operation."""
    if torch := sys.modules.get("torch"):
        tensor = torch.Tensor
        torch.autograd.graph.increment_version(
            [leaves[n] for n in positions if isinstance(leaves[n], tensor)]
        )
