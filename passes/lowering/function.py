"""Lowers one function of the torch dialect to a Program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from ..._base.dtypes import NUMPY
from ..._base.errors import UnsupportedOp, UnsupportedOpError
from ..._base.report import SourceOp
from .. import torch_ir
from ..loops.buffer import Buffer, Role
from ..loops.domain import indices_of, same_index, variables_for
from ..loops.expr import const
from ..loops.index import Index, Symbol, as_index, flatten, product
from ..loops.program import Program
from . import contractions, control, fourier, grouped, indexing, pointwise, reductions, sorting, views
from .builder import LoopBuilder, Rule, Tensor, Unsupported
from .sizes import parse_scalar, parse_size

RULES: dict[str, Rule] = (
    (views.RULES | pointwise.RULES | reductions.RULES | sorting.RULES | indexing.RULES | contractions.RULES)
    | grouped.RULES
    | fourier.RULES
)
# Handled here, not by a rule: they make values that are not tensors, or make no code.
STRUCTURAL = frozenset({"prim.ListConstruct", "vtensor.literal", "fxkiln.size", "fxkiln.real", "func.return"})
STRUCTURAL |= control.OPERATIONS
_UNCHECKED_VIEWS = 4


def lower_function(function: ir.Operation) -> Program:
    return _Lowering(function).run()


class _Lowering:
    def __init__(self, function: ir.Operation) -> None:
        self._function = function
        self._program = Program(torch_ir.function_name(function))
        self._builder = LoopBuilder(self._program)
        self._values: dict[ir.Value, Any] = {}
        self._arguments: dict[int, Buffer] = {}
        self._sizes: dict[str, Index] = {}
        self._literals: dict[tuple[Any, ...], Buffer] = {}
        # The views that lead to a value, which have no node of their own to be reported under.
        self._views: dict[ir.Value, tuple[SourceOp, ...]] = {}
        self._depths: dict[ir.Value, int] = {}  # How many views lead to a value.

    def run(self) -> Program:
        if "fxkiln.symbols" in self._function.attributes:
            declared: Any = ir.DictAttr(self._function.attributes["fxkiln.symbols"])
            for entry in declared:
                self._program.symbols[entry.name] = Symbol(entry.name, *ir.DenseI64ArrayAttr(entry.attr))
        for position, argument in enumerate(self._function.regions[0].blocks[0].arguments):
            self._bind_argument(position, argument)
        *operations, terminator = torch_ir.body(self._function)
        if any(torch_ir.op_name(op) in control.OPERATIONS for op in operations[:1]):
            return self._direct(operations, terminator)
        for op in operations:
            try:
                self._lower(op)
            except Unsupported as refusal:
                origin = torch_ir.source_op(op)
                raise UnsupportedOpError([UnsupportedOp(origin.op, origin.location, str(refusal))]) from None
        self._bind_results(terminator)
        return self._program

    def _direct(self, operations: Sequence[ir.Operation], terminator: ir.Operation) -> Program:
        parameters = self._function.regions[0].blocks[0].arguments
        buffers = {parameters[position]: buffer for position, buffer in self._arguments.items()}
        for op in operations:
            results = [
                Buffer(tuple(map(self._size, torch_ir.shape(r))), torch_ir.dtype(r)) for r in op.results
            ]
            buffers |= zip(op.results, results, strict=True)
            self._builder.origins = (torch_ir.source_op(op),)
            self._builder.add(
                control.lower_step(op, [buffers[each] for each in op.operands], results, self._size)
            )
        for buffer in (buffers[value] for value in terminator.operands):
            buffer.role = "output" if buffer.role == "temporary" else buffer.role
            self._program.results.append((buffer, buffer.shape))
        return self._program

    def _size(self, size: int | str | None) -> Index:
        if size is None:
            raise Unsupported("a dynamic size has no symbolic expression")
        if isinstance(size, str) and size not in self._sizes:
            self._sizes[size] = parse_size(size, self._program.symbols)
        return self._sizes[size] if isinstance(size, str) else as_index(size)

    def _bind_argument(self, position: int, argument: ir.Value) -> None:
        def attribute(name: str) -> Any:
            return torch_ir.attribute_at(self._function, "arg_attrs", position, f"fxkiln.{name}")

        if not torch_ir.is_tensor(argument):
            self._values[argument] = self._size(attribute("value"))
            self._program.arguments.append(self._values[argument])
            return
        weight = attribute("weight")
        shape = tuple(self._size(size) for size in torch_ir.shape(argument))
        role: Role = "input" if weight is None else "weight"
        buffer = Buffer(shape, torch_ir.dtype(argument), role, weight or f"input {position}")
        self._arguments[position] = buffer
        self._values[argument] = Tensor.of(buffer)
        if weight is None:
            self._program.arguments.append(buffer)

    def _operand(self, value: ir.Value) -> Any:
        return self._values[value] if value in self._values else torch_ir.constant(value)

    def _lower(self, op: ir.Operation) -> None:
        name = torch_ir.op_name(op)
        if name.startswith("constant."):
            return
        operands = [self._operand(operand) for operand in op.operands]
        inherited = tuple(origin for operand in op.operands for origin in self._views.get(operand, ()))
        if name == "prim.ListConstruct":
            self._values[op.result], self._views[op.result] = operands, inherited
            return
        if name in ("fxkiln.size", "fxkiln.real"):
            self._values[op.result] = parse_scalar(operands[0], self._program.symbols)
            return
        builder = self._builder
        builder.origins = tuple(dict.fromkeys((torch_ir.source_op(op), *inherited)))
        builder.shapes = [tuple(map(self._size, torch_ir.shape(result))) for result in op.results]
        builder.dtypes = [torch_ir.dtype(result) for result in op.results]
        node_count = len(self._program.nodes)
        results = self._literal(op) if name == "vtensor.literal" else RULES[name](builder, *operands)
        for value, result in zip(
            op.results, results if isinstance(results, list) else [results], strict=False
        ):
            self._values[value] = result
            if len(self._program.nodes) == node_count:
                self._views[value] = builder.origins[:16]
                self._bound_view(
                    value, 1 + max((self._depths.get(each, 0) for each in op.operands), default=0)
                )

    def _bound_view(self, value: ir.Value, depth: int) -> None:
        """Stores a view of views if its indices have grown too long."""
        view: Tensor = self._values[value]
        self._depths[value] = depth
        if depth > _UNCHECKED_VIEWS and any(
            found.is_tangled for found in view.at(indices_of(variables_for(view.shape))).loads
        ):
            buffer = Buffer(view.shape, view.dtype, order=tuple(range(view.rank)))
            self._values[value], self._depths[value] = Tensor.of(self._builder.fill(buffer, view.at)), 0

    def _literal(self, op: ir.Operation) -> Tensor:
        shape, dtype = self._builder.shape, self._builder.dtype
        data, is_splat = torch_ir.literal_bytes(op) if product(shape) != 0 else (bytes(8), True)
        if is_splat:
            value = const(np.frombuffer(data, NUMPY[dtype])[0].item(), dtype)
            return self._builder.view(lambda _: value)
        return Tensor.of(
            self._literals.setdefault((shape, dtype, data), Buffer(shape, dtype, "literal", data=data))
        )

    def _bind_results(self, terminator: ir.Operation) -> None:
        def argument(position: int, name: str) -> Buffer | None:
            index = torch_ir.attribute_at(self._function, "res_attrs", position, f"fxkiln.{name}")
            return None if index is None else self._arguments[index]

        values = list(terminator.operands)
        updated = {position: argument(position, "updates") for position in range(len(values))}
        claimed: set[Buffer] = set()
        for position, target in updated.items():
            if target is not None:
                target.role = "state" if target.role == "weight" else target.role
                self._program.updates[target] = self._own_buffer(values[position], claimed)
        for position, value in enumerate(values):
            if updated[position] is None:
                buffer = argument(position, "alias")
                if buffer is None:
                    buffer = self._own_buffer(value, claimed)
                    buffer.role = buffer.storage.role = "output"
                self._program.results.append((buffer, self._values[value].shape))

    def _own_buffer(self, value: ir.Value, claimed: set[Buffer]) -> Buffer:
        """A row-major buffer that holds `value` and is no other result."""
        tensor: Tensor = self._values[value]
        indices = indices_of(variables_for(tensor.shape))
        read = tensor.at(indices)
        if (
            read.op == "load"
            and (buffer := read.buffer).role == "temporary"
            and buffer not in claimed
            and (buffer.dtype, buffer.numel, buffer.order) == (tensor.dtype, product(tensor.shape), None)
            and same_index(read.address, flatten(indices, tensor.shape))
        ):
            claimed.add(buffer)
        else:
            self._builder.origins = self._views.get(value, ())
            buffer = self._builder.fill(Buffer(tensor.shape, tensor.dtype), tensor.at)
        buffer.order = tuple(range(len(buffer.shape)))
        return buffer
