"""Works out the types that a dump omits from how its values are used, and assumes the rest.

Facts spread both ways through the rules; an operation whose operands are all known is run on
fake tensors. Only then come guesses, one statement at a time, and last of all default sizes.
"""

import logging
from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ...._base.errors import ReadError
from ...._base.sizes import symbols_in
from ...._decompose import bounds
from ...._graph.specs import DTYPE_NAMES, DTYPES
from .. import limits, targets
from ..annotations import check_shape
from ..operations import operation
from ..overrides import sizes_of, spell
from ..program import (
    Attribute,
    Fixed,
    Integer,
    Parameter,
    Ref,
    Shaped,
    SourceProgram,
    Statement,
    Type,
    abridged,
    map_leaves,
    map_refs,
    refs,
)
from ..sizes import value_at
from . import layer_rules, layout_rules  # noqa: F401  They register their rules.
from .rules import Call, rule_for
from .schemas import typed_arguments
from .unknowns import Cell, Slot, Solver

_DEFAULT_SIZE, _DEFAULT_RANK = 8, 2
_FIRST_EXAMPLE = 48
_SCALAR_RESULTS = ("size", "sym_size", "sym_numel", "numel", "dim", "len", "item", "sym_stride", "stride")
_USUAL_DTYPES = {"index": "i64", "indices": "i64", "mask": "bool", "condition": "bool"}
_TAKES_SIZES = ("view", "reshape", "_unsafe_view", "expand", "full", "zeros", "ones", "empty", "new_zeros")


def is_open(declared: Type | None) -> bool:
    return declared is None or (isinstance(declared, Shaped) and declared.dtype is None)


def complete_types(program: SourceProgram, layers: dict[str, torch.nn.Module]) -> list[str]:
    """Gives every parameter and attribute a type. Returns the names of those with assumed sizes."""
    holders: list[tuple[str, Parameter | Attribute]] = [(p.name, p) for p in program.parameters]
    missing = [
        (name, holder) for name, holder in (*holders, *program.attributes.items()) if is_open(holder.type)
    ]
    if not missing:
        return []
    inference = Inference(program, layers)
    slots = [inference.slot_of(name, holder) for name, holder in missing]
    inference.deduce()
    deduced = [(slot.sizes is not None, slot.dtype.value is not None) for slot in slots]
    if any(slot.holes() for slot in slots):
        inference.assume(slots)

    assumed: dict[str, list[str]] = defaultdict(list)
    assumed_dtypes: dict[str, list[str]] = defaultdict(list)
    for (name, holder), slot, (knew_shape, knew_dtype) in zip(missing, slots, deduced, strict=True):
        if not all(isinstance(size, int) for size in slot.sizes or ()):  # A call may hold any text.
            raise ReadError(f"{name} has a size that is no number", line=holder.line)
        declared = inference.type_of(slot, is_input=isinstance(holder, Parameter))
        holder.type = declared  # type: ignore[assignment]
        if not isinstance(declared, Shaped):
            continue
        check_shape(name, declared.shape, holder.line)
        if not knew_shape:
            assumed[spell(declared)].append(name)
        elif not knew_dtype:
            assumed_dtypes[str(declared.dtype)].append(name)
    for spelled, names in assumed.items():
        program.assumptions.append(
            f"{abridged(names, 12)} {'is' if len(names) == 1 else 'are'} {spelled}; "
            f"--shape {names[0]}={spelled} {_or_weights(names, program)}overrides it"
        )
    for dtype, names in assumed_dtypes.items():
        program.assumptions.append(
            f"{abridged(names)}, sized by use, {'holds' if len(names) == 1 else 'hold'} {dtype}; "
            f"--shape NAME=SIZESxDTYPE {_or_weights(names, program)}overrides it"
        )
    return [name for names in assumed.values() for name in names]


def _or_weights(names: list[str], program: SourceProgram) -> str:
    return "or --weights " if names[0] in program.attributes else ""


class Inference:
    def __init__(self, program: SourceProgram, layers: dict[str, torch.nn.Module]) -> None:
        self._program, self._layers = program, layers
        self._solver = Solver()
        self._fake_mode = FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True)
        self._metered = _Metered(bounds.Budget(len(program.statements)))
        self._results: dict[str, Any] = {}
        self._producers: dict[str, str] = {}
        self._takers: dict[str, set[int]] = defaultdict(set)
        self._done: set[int] = set()
        self._statements: list[Statement] = []
        self._examples: dict[str, int] = {}
        for parameter in program.parameters:
            for size in sizes_of(parameter.type):
                for name in symbols_in(size):
                    self._examples.setdefault(name, _FIRST_EXAMPLE + 8 * len(self._examples))
        self._attributes = {name: self._declared(a.type) for name, a in program.attributes.items()}
        self.slots = {parameter.name: self._declared(parameter.type) for parameter in program.parameters}
        self._mark_integer_inputs()

    def slot_of(self, name: str, holder: Parameter | Attribute) -> Slot:
        return self.slots[name] if isinstance(holder, Parameter) else self._attributes[name]

    def type_of(self, slot: Slot, is_input: bool) -> Type:
        if slot.scalar is not None:
            return Integer(None, slot.scalar.value)
        symbols = {example: name for name, example in self._examples.items()} if is_input else {}
        return Shaped(slot.dtype.value, tuple(symbols.get(size, size) for size in slot.sizes or ()))

    def deduce(self) -> None:
        """Takes in the statements that the program has gained, and spreads the facts."""
        for statement in self._program.statements[len(self._statements) :]:
            if statement.kind == "get_attr":
                attribute = self._program.attributes.get(statement.target)
                slot = self._attributes.setdefault(
                    statement.target, self._declared(attribute.type if attribute else None)
                )
            else:
                slot = self._declared(statement.type)
                if slot.scalar is None and self._gives_scalar(statement):
                    slot.scalar = Cell()
                self._solver.queue.append(len(self._statements))
            self.slots[statement.name] = slot
            self._producers[statement.name] = statement.target
            self._statements.append(statement)
        self._spread()

    def assume(self, wanted: list[Slot]) -> None:
        calls = [index for index, statement in enumerate(self._statements) if statement.kind != "get_attr"]
        for index in calls:
            self._visit(index, guess=True)
            self._spread()
        for index in calls:
            statement = self._statements[index]
            for ref in reversed(list(refs((statement.args, statement.kwargs)))):
                if self.slots[ref.name].holes():
                    self._visit(index, guess=True)
                    self._spread()
                    self._fill(self.slots[ref.name], _rank_needed(statement))
        for slot in wanted:
            self._fill(slot, 0)

    def _fill(self, slot: Slot, rank: int) -> None:
        if slot.parts is not None:
            return
        if slot.scalar is None:
            self._solver.equate(slot.dtype, "f32")
            if slot.dims is None:
                self._solver.rank(slot, rank)
            self._spread()
        for cell in [slot.scalar] if slot.scalar else slot.dims or ():
            self._solver.equate(cell, cell.root.default or _DEFAULT_SIZE)
            self._spread()

    def _declared(self, declared: Type | None) -> Slot:
        slot = Slot()
        if isinstance(declared, Shaped):
            slot.dtype = Cell(declared.dtype)
            self._solver.shape(slot, [value_at(size, self._examples) for size in declared.shape])
        elif isinstance(declared, Integer):
            slot.scalar = Cell(
                declared.example if declared.value is None else value_at(declared.value, self._examples)
            )
        elif isinstance(declared, Fixed):
            slot.scalar = Cell(_Constant(declared.value))
        return slot

    def _mark_integer_inputs(self) -> None:
        untyped = {parameter.name for parameter in self._program.parameters if parameter.type is None}
        for statement in self._program.statements if untyped else ():
            name = targets.base_name(statement.target)
            if name in _TAKES_SIZES:
                first = 0 if name in ("full", "zeros", "ones", "empty") else 1
                for ref in refs(statement.args[first : 1 if name == "full" else None]):
                    if ref.name in untyped:
                        self.slots[ref.name].scalar = Cell()
            for _, kind, value in typed_arguments(statement):
                for ref in refs(value) if kind in ("int", "List[int") else ():
                    if ref.name in untyped:
                        self.slots[ref.name].scalar = Cell()

    def _gives_scalar(self, statement: Statement) -> bool:
        name = targets.base_name(statement.target)
        if name == "getattr":
            return statement.args[1:] in (("shape",), ("dtype",), ("device",), ("ndim",))
        is_arithmetic = statement.target.startswith(("operator.", "math.", "torch.sym_"))
        return name in _SCALAR_RESULTS or (
            is_arithmetic and all(self.slots[r.name].scalar for r in refs(statement.args))
        )

    def _spread(self) -> None:
        while self._solver.queue:
            self._visit(self._solver.queue.popleft(), guess=False)

    def _visit(self, index: int, guess: bool) -> None:
        if index in self._done:
            return
        statement = self._statements[index]
        out = self.slots[statement.name]
        operands = [self.slots[ref.name] for ref in refs((statement.args, statement.kwargs))]
        args, kwargs = map_refs((statement.args, statement.kwargs), lambda ref: self.slots[ref.name])
        if (whole := self._unfinished_tuple(statement)) is not None:
            # Until such an operation has run, its slot describes its first result.
            self._takers[whole].add(index)
            if args[1] == 0:
                self._solver.equate(out.shape, args[0].shape)
                self._solver.equate(out.dtype, args[0].dtype)
            return
        if any(operand.holes() for operand in operands):
            for slot in (*operands, out):
                for hole in slot.holes():
                    hole.watchers.add(index)
            # Rules expect the usual arguments; where they are not, tracing has the last word.
            with suppress(Exception):
                self._apply_rule(statement, args, kwargs, out, guess)
            return
        self._done.add(index)
        if out.holes() or _gives_tuple(statement.target):
            with suppress(Exception):
                self._record(out, self._run(statement, args, kwargs))
            self._solver.queue.extend(sorted(self._takers.pop(statement.name, ())))

    def _unfinished_tuple(self, statement: Statement) -> str | None:
        """The name of the tuple that the statement takes a part of, if its parts are not known yet."""
        match statement.target, statement.args:
            case "operator.getitem", (Ref(name), int()) if self.slots[name].parts is None:
                return name if _gives_tuple(self._producers.get(name, "")) else None
        return None

    def _apply_rule(self, statement: Statement, args: Any, kwargs: Any, out: Slot, guess: bool) -> None:
        name = targets.base_name(statement.target)
        for role, _, value in typed_arguments(statement) if guess else ():
            for ref in refs(value) if role in _USUAL_DTYPES else ():
                self._solver.equate(self.slots[ref.name].dtype, _USUAL_DTYPES[role])
        if statement.kind == "call_module":
            name, args, kwargs = self._layer_call(self._layers[statement.target], *args)
        elif statement.target == "torch.nn.functional.embedding":
            kwargs = {"indices_first": True}
        if (rule := rule_for(name)) and (out.scalar is None or name in ("size", "sym_size", "item")):
            rule(Call(self._solver, name.removesuffix("_copy"), args, kwargs, out, guess))

    def _layer_call(
        self, layer: Any, source: Slot, *others: Any
    ) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
        """The functional operation whose rule describes a layer."""
        kind = type(layer).__name__.lower()
        tensor = getattr(layer, "weight", None)
        weight = (
            None if tensor is None else self._declared(Shaped(DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)))
        )
        if kind.startswith("conv") and not layer.transposed:
            return kind, (source, weight, None, layer.stride, layer.padding, layer.dilation, layer.groups), {}
        if kind == "layernorm":
            return "layer_norm", (source, layer.normalized_shape), {}
        if kind == "embedding":
            return kind, (weight, source), {}
        if kind in ("crossentropyloss", "nllloss"):
            return "nll_loss", (source, *others), {}
        if "pool2d" in kind:
            return "max_pool2d", (source,), {}
        return (
            {"dropout": "clone", "identity": "clone"}.get(kind, "batch_norm" if "norm" in kind else kind),
            (source, weight),
            {},
        )

    def _run(self, statement: Statement, args: Any, kwargs: Any) -> Any:
        args, kwargs = map_leaves((args, kwargs), _describe)
        key = repr((statement.kind, statement.target, args, kwargs))
        if key not in self._results:
            result = self._run_fake(statement, args, kwargs)
            bounds.check_value(result)
            self._results[key] = result
        return self._results[key]

    def _run_fake(self, statement: Statement, args: Any, kwargs: Any) -> Any:
        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, Shaped):
                return leaf
            return torch.empty([int(size) for size in leaf.shape], dtype=DTYPES[str(leaf.dtype)])

        if targets.is_mode(statement.target):
            return None
        disabled = logging.root.manager.disable
        logging.disable(logging.ERROR)
        try:
            # Inference mode shows composite operations whole to the budget.
            with self._fake_mode, self._metered, torch.inference_mode():
                args, kwargs = map_leaves((args, kwargs), fake)
                if "device" in kwargs:
                    kwargs |= {"device": "cpu"}
                if statement.kind == "call_module":
                    layer = self._layers[statement.target]
                    state = {n: torch.empty(t.shape, dtype=t.dtype) for n, t in layer.state_dict().items()}
                    return torch.func.functional_call(layer, state, args, kwargs)
                if statement.kind == "call_method":
                    method = "clone" if statement.target == "cuda" else statement.target
                    return (
                        getattr(args[0], method)(*args[1:], **kwargs) if targets.is_method(method) else None
                    )
                function, args = operation(statement, args)
                bounds.check_call(function, args)
                return function(*args, **kwargs)
        finally:
            logging.disable(disabled)

    def _record(self, slot: Slot, value: Any) -> None:
        waiting = slot.holes()
        if isinstance(value, torch.Tensor):
            if value.dim() <= limits.RANK:
                self._solver.equate(slot.dtype, DTYPE_NAMES[value.dtype])
                self._solver.shape(slot, list(value.shape))
            return
        if isinstance(value, list | tuple):
            slot.parts = [Slot() for _ in value]
            for part, item in zip(slot.parts, value, strict=True):
                self._record(part, item)
        else:
            slot.scalar = slot.scalar or Cell()
            self._solver.equate(slot.scalar, Cell(value if type(value) is int else _Constant(value)))
        self._solver.queue.extend(sorted({index for hole in waiting for index in hole.watchers}))

    def known_value(self, name: str) -> Any:
        """A scalar's value, a tensor's Shaped, a tuple of those, or None."""
        slot = self.slots[name]
        return None if slot.holes() else _describe(slot)


class _Metered(TorchDispatchMode):
    def __init__(self, budget: bounds.Budget) -> None:
        super().__init__()
        self._budget = budget

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._budget.spend_on(func, args)
        return func(*args, **(kwargs or {}))


class _Constant:
    """Wraps a value that is not an integer, since None in a cell means unknown."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _describe(leaf: Any) -> Any:
    if not isinstance(leaf, Slot):
        return leaf
    if leaf.parts is not None:
        return tuple(map(_describe, leaf.parts))
    if leaf.scalar is not None:
        return leaf.scalar.value.value if isinstance(leaf.scalar.value, _Constant) else leaf.scalar.value
    return Shaped(leaf.dtype.value, leaf.sizes or ())


def _gives_tuple(target: str) -> bool:
    """Whether an operation has several results, of which its rule describes the first."""
    name = targets.base_name(target)
    return "native_" in name or name.endswith(("with_indices", "cudnn_batch_norm"))


def _rank_needed(statement: Statement) -> int:
    """Enough dimensions for any argument that may be an axis."""
    name = targets.base_name(statement.target)
    if name == "scaled_dot_product_attention":
        return 4
    takes_axes = any(
        word in name for word in ("transpose", "sum", "mean", "softmax", "select", "slice", "flatten")
    )
    axes: list[Any] = []
    map_leaves(
        (statement.args[1 : 3 if name == "transpose" else 2], statement.kwargs.get("dim")), axes.append
    )
    needed = [
        axis + 1 if axis >= 0 else -axis
        for axis in axes
        if takes_axes and type(axis) is int and abs(axis) < 8
    ]
    return max([_DEFAULT_RANK, *needed])
