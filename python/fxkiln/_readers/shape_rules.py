"""What each operation implies about the types of its operands and result.

A rule states facts. With `guess`, it also states what is merely usual, such as that nothing broadcasts.
Rules see arguments with a Slot for each node, and may raise on arguments that they do not expect.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from .unknowns import Cell, Slot, Solver

_IMAGE_SIZE, _KERNEL_SIZE, _TABLE_ROWS = 32, 3, 1024
_PREDICATES = ["eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "logical_not", "logical_and", "logical_or", "logical_xor"]
_SCALAR_OPERATORS = ["truediv", "floordiv", "mod", "and", "or", "xor", "invert", "pos", "iadd", "isub", "imul", "itruediv", "rsub"]
_FLOATS = ("f16", "bf16", "f32", "f64")


@dataclass
class Call:
    solver: Solver
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Slot
    guess: bool

    def arg(self, position: int, keyword: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def sizes(self, position: int) -> list[Any]:
        """A size list, whether it is one argument or all the remaining ones."""
        first = self.arg(position, "size")
        if isinstance(first, Slot) and first.parts is not None:
            first = first.parts
        items = first if isinstance(first, list | tuple) else self.args[position:]
        return [(item.scalar or Cell()) if isinstance(item, Slot) else item for item in items]

    def same_dtype(self, *slots: Any) -> None:
        for slot in slots:
            if isinstance(slot, Slot):
                self.solver.equate(slot.dtype, self.out.dtype)

    def same_shape(self, slot: Slot) -> None:
        self.solver.equate(slot.shape, self.out.shape)


Rule = Callable[[Call], None]
_RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@cache
def rule_for(name: str) -> Rule | None:
    if name in _RULES:
        return _RULES[name]
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if isinstance(packet, torch._ops.OpOverloadPacket) else ()
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, overload).tags for overload in overloads)
    return _pointwise if is_pointwise or name in _SCALAR_OPERATORS else None


@_rule("where masked_fill")
def _pointwise(call: Call) -> None:
    solver, out = call.solver, call.out
    operands = [
        arg for arg in (*call.args, *call.kwargs.values()) if isinstance(arg, Slot) and not arg.scalar
    ]
    mask = {"where": 0, "masked_fill": 1}.get(call.name)
    if mask is not None:
        solver.equate(call.args[mask].dtype, "bool")
    if call.name in _PREDICATES:
        solver.equate(out.dtype, "bool")
    if len(set(operands)) == 1:
        call.same_shape(operands[0])
    known = [operand.dims for operand in operands if operand.dims is not None]
    if known and (call.guess or len(known) == len(operands)):
        result = out.dims if out.dims is not None else solver.rank(out, max(map(len, known)))
        for dims in known:
            for dim, size in zip(reversed(dims), reversed(result), strict=False):
                if dim.value != 1 and (call.guess or dim.value is not None):
                    solver.equate(dim, size)
        for axis, size in enumerate(reversed(result), 1):
            if all(dims[-axis].value == 1 for dims in known if len(dims) >= axis):
                solver.equate(size, 1)
    if not call.guess:
        return
    values = [operand for operand in operands if mask is None or operand is not call.args[mask]]
    floating = next((value.dtype for value in values if value.dtype.value in _FLOATS), None)
    for operand in operands:
        if operand.dims is None:
            call.same_shape(operand)
    for value in values:
        if call.name.startswith(("logical", "bitwise")) or call.name in ("and", "or", "xor", "invert"):
            solver.equate(value.dtype, "bool")
        elif floating is not None and value.dtype.value is None:
            solver.equate(value.dtype, floating)
        elif call.name not in _PREDICATES and all(other.dtype.value is None for other in values):
            call.same_dtype(value)


@_rule("clone detach alias contiguous lift_fresh_copy lift_fresh lift cpu cuda dropout tril triu flip roll")
def _copy(call: Call) -> None:
    call.same_shape(call.args[0])
    call.same_dtype(call.args[0])
    if call.guess and call.name.startswith("lift"):
        call.solver.rank(call.out, 0)  # Most lifted constants are Python numbers.


@_rule(
    """to _to_copy convert_element_type type_as float half double bfloat16 long int bool softmax _softmax
    log_softmax _log_softmax _safe_softmax cumsum zeros_like ones_like full_like empty_like copy relu6
    hardswish hardtanh leaky_relu elu mish native_dropout"""
)
def _same_shape(call: Call) -> None:
    call.same_shape(call.args[0])


@_rule("view reshape _unsafe_view _reshape_alias view_copy")
def _view(call: Call) -> None:
    solver, source = call.solver, call.args[0]
    sizes = call.sizes(1)
    if not all(isinstance(size, int | Cell) for size in sizes):
        return
    call.same_dtype(source)
    solver.shape(call.out, [None if size == -1 else size for size in sizes])
    if source.dims is None and call.guess:
        call.same_shape(source)
    for one, other in ((source, call.out), (call.out, source)):
        if one.dims is None or other.dims is None:
            continue
        holes = [dim for dim in one.dims if dim.value is None]
        known = math.prod(dim.value for dim in one.dims if dim.value is not None)
        total = math.prod(dim.value for dim in other.dims if dim.value is not None)
        if holes and known and other.sizes is not None and (len(holes) == 1 or call.guess or total == known):
            for hole in holes[:-1]:
                solver.equate(hole, 1)
            solver.equate(holes[-1], total // known)
        elif holes and known and one is source:
            holes[-1].root.default = (
                total // math.gcd(total, known) if total % known or total > known else None
            )


@_rule("t transpose permute")
def _transpose(call: Call) -> None:
    source = call.args[0]
    call.same_dtype(source)
    ranked = source.dims if source.dims is not None else call.out.dims
    if call.name == "permute":
        order = call.sizes(1)
    elif call.name == "t":
        order = [1, 0] if ranked is None else list(reversed(range(len(ranked))))
    elif ranked is not None:
        order = list(range(len(ranked)))
        order[call.args[1]], order[call.args[2]] = order[call.args[2]], order[call.args[1]]
    else:
        return
    dims = call.solver.rank(source, len(order))
    call.solver.shape(call.out, [dims[axis] for axis in order])


@_rule("unsqueeze")
def _unsqueeze(call: Call) -> None:
    source = call.args[0]
    call.same_dtype(source)
    if source.dims is not None or call.out.dims:
        dims: list[Any] = list(source.dims or call.solver.rank(source, len(call.out.dims or [0]) - 1))
        dims.insert(call.arg(1, "dim") % (len(dims) + 1), 1)
        call.solver.shape(call.out, dims)


@_rule("slice narrow index_select gather")
def _along_one_axis(call: Call) -> None:
    solver, source, axis = call.solver, call.args[0], call.arg(1, "dim", 0)
    call.same_dtype(source)
    index = call.arg(2, "index") if call.name in ("index_select", "gather") else None
    if index is not None:
        solver.equate(index.dtype, "i64")
    if (ranked := source.dims or call.out.dims) is None:
        return
    dims, result = solver.rank(source, len(ranked)), solver.rank(call.out, len(ranked))
    for position, (dim, size) in enumerate(zip(dims, result, strict=True)):
        if position != axis % len(dims) and (call.name != "gather" or call.guess):
            solver.equate(dim, size)
    if call.name == "gather":
        call.same_shape(index)
    elif index is not None:
        solver.shape(index, [result[axis]])
    elif (
        call.name == "slice" and call.arg(2, "start") in (0, None) and (call.arg(3, "end") or 2**62) >= 2**62
    ):
        solver.equate(dims[axis], result[axis]) if call.arg(4, "step", 1) == 1 else None
    elif call.name == "slice" and isinstance(end := call.arg(3, "end"), int) and 0 < end < 2**31:
        dims[axis].root.default = max(dims[axis].root.default or 0, end)


@_rule("cat concat stack")
def _concatenate(call: Call) -> None:
    if not call.guess:
        return
    parts = call.args[0]
    call.same_dtype(*parts)
    model = next((part for part in parts if part.dims is not None), parts[0])
    for part in parts:
        if call.name == "stack" or model.dims is None:
            call.solver.equate(part.shape, model.shape)
        else:
            axis = call.arg(1, "dim", 0) % len(model.dims)
            call.solver.shape(part, [None if i == axis else dim for i, dim in enumerate(model.dims)])


@_rule("expand")
def _expand(call: Call) -> None:
    call.same_dtype(call.args[0])
    call.solver.shape(call.out, [None if size == -1 else size for size in call.sizes(1)])
    if call.guess:
        call.same_shape(call.args[0])


@_rule("mm bmm addmm baddbmm matmul")
def _matmul(call: Call) -> None:
    solver = call.solver
    left, right = call.args[1:3] if "add" in call.name else call.args[:2]
    rank = 3 if "b" in call.name else 2
    if call.name == "matmul":
        if not call.guess and (left.dims is None or right.dims is None):
            return
        a = left.dims or solver.rank(left, max(len(call.out.dims or ()), 2))
        b = right.dims or solver.rank(right, 2)
        solver.equate(a[-1], b[-min(len(b), 2)])
        if len(b) == 2 or (len(a) == len(b) > 2 and call.guess):
            solver.shape(call.out, [*a[:-1], b[-1]])
            solver.shape(right, [*a[: len(b) - 2], *b[-2:]])
    else:
        *batch, rows, inner = solver.rank(left, rank)
        columns = solver.rank(right, rank)[-1]
        solver.shape(right, [*batch, inner, columns])
        solver.shape(call.out, [*batch, rows, columns])
    call.same_dtype(*call.args)
    if "add" in call.name and (call.guess or call.name == "addmm"):
        bias = call.args[0]
        solver.shape(bias, [columns] if call.name == "addmm" else call.out.dims or [])


@_rule("linear")
def _linear(call: Call) -> None:
    solver, source, weight, bias = call.solver, call.args[0], call.arg(1, "weight"), call.arg(2, "bias")
    features, inner = solver.rank(weight, 2)
    call.same_dtype(source, weight, bias)
    if bias is not None:
        solver.shape(bias, [features])
    if ranked := source.dims or call.out.dims:
        solver.shape(source, [*ranked[:-1], inner])
        solver.shape(call.out, [*ranked[:-1], features])


@_rule("embedding")
def _embedding(call: Call) -> None:
    table, indices = call.args[:2]
    if call.kwargs.get("indices_first"):
        table, indices = indices, table
    rows, width = call.solver.rank(table, 2)
    rows.root.default = _TABLE_ROWS
    call.solver.equate(indices.dtype, "i64")
    call.same_dtype(table)
    if indices.dims is not None or call.out.dims:
        leading = indices.dims if indices.dims is not None else (call.out.dims or [])[:-1]
        call.solver.shape(indices, leading)
        call.solver.shape(call.out, [*leading, width])


@_rule("index _unsafe_index index_put")
def _index(call: Call) -> None:
    call.same_dtype(call.args[0])
    if not call.guess:
        return
    indices = [index for index in call.args[1] if index is not None]
    model = next((index for index in indices if index.dims is not None), None)
    for index in indices:
        call.solver.equate(index.dtype, "i64")
        if index.dims is None and model is not None:
            call.solver.equate(index.shape, model.shape)
        elif index.dims is None and call.out.dims is None:
            call.solver.rank(index, 1)


@_rule("layer_norm native_layer_norm rms_norm")
def _layer_norm(call: Call) -> None:
    source, normalized = call.args[0], call.arg(1, "normalized_shape")
    call.same_shape(source)
    call.same_dtype(source)
    for operand in (call.arg(2, "weight"), call.arg(3, "bias")):
        if isinstance(operand, Slot):
            call.solver.shape(operand, normalized)
            call.same_dtype(operand if call.guess else None)
    for dim, size in zip(reversed(source.dims or []), reversed(normalized), strict=False):
        call.solver.equate(dim, size)


@_rule(
    """batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training group_norm
    _native_batch_norm_legit_functional cudnn_batch_norm native_group_norm instance_norm"""
)
def _channel_norm(call: Call) -> None:
    source = call.args[0]
    call.same_shape(source)
    call.same_dtype(source)
    channels = source.dims[1] if source.dims else Cell()
    for operand in (*call.args[1:], *call.kwargs.values()):
        if isinstance(operand, Slot) and not operand.scalar:
            call.solver.shape(operand, [channels])


@_rule("convolution _convolution conv1d conv2d conv3d convolution_backward")
def _convolution(call: Call) -> None:
    solver, args, out = call.solver, call.args, call.out
    if call.name == "convolution_backward":
        out, args = args[0], args[1:]
    source, weight, bias = (*args, call.kwargs.get("bias"))[:3]
    options = dict(zip(("stride", "padding", "dilation", "groups"), args[3:], strict=False)) | call.kwargs
    transposed = False
    if "convolution" in call.name:
        transposed, options["groups"] = args[6], args[8]
    spatial = len(args[3]) if "convolution" in call.name else int(call.name[4])
    if source.dims is not None and len(source.dims) != spatial + 2:
        return
    (batch, channels, *image), (first, second, *kernel), (_, filters, *result) = (
        solver.rank(slot, spatial + 2) for slot in (source, weight, out)
    )
    for slot in (weight, out):
        solver.equate(source.dtype, slot.dtype)
    solver.shape(out, [batch, filters, *result])
    whole, grouped = (channels, filters) if transposed else (filters, channels)
    solver.equate(first, whole)
    groups = options.get("groups", 1)
    whole.root.default = grouped.root.default = groups if groups > 1 else None
    if groups == 1:
        solver.equate(second, grouped)
    elif second.value is not None:
        solver.equate(grouped, second.value * groups)
    elif grouped.value is not None:
        solver.equate(second, grouped.value // groups)
    if isinstance(bias, Slot):
        solver.shape(bias, [filters])
        solver.equate(bias.dtype, source.dtype)
    elif bias:
        solver.equate(filters, bias[0])
    for axis, (size, taps, produced) in enumerate(zip(image, kernel, result, strict=True)):
        stride, padding, dilation = (
            value[axis % len(value)] if isinstance(value := options.get(name, usual), list | tuple) else value
            for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1))
        )
        size.root.default = _IMAGE_SIZE
        taps.root.default = (
            2 * padding // dilation + 1 if isinstance(padding, int) and padding else _KERNEL_SIZE
        )
        if size.value and taps.value and not transposed and isinstance(padding, int):
            solver.equate(
                produced, (size.value + 2 * padding - dilation * (taps.value - 1) - 1) // stride + 1
            )


@_rule(
    "max_pool2d max_pool2d_with_indices avg_pool2d adaptive_avg_pool2d _adaptive_avg_pool2d upsample_nearest2d"
)
def _pool(call: Call) -> None:
    call.same_dtype(call.args[0])
    if call.args[0].dims is not None or call.guess:
        batch, channels, *image = call.solver.rank(call.args[0], 4)
        call.solver.shape(
            call.out, [batch, channels, None, None] if len(call.args[0].dims) == 4 else [None] * 3
        )
        for size in image:
            size.root.default = _IMAGE_SIZE


@_rule("size sym_size")
def _size(call: Call) -> None:
    dims, axis = call.args[0].dims, call.arg(1, "dim")
    if dims is not None and call.out.scalar is not None and axis is not None:
        call.solver.equate(call.out.scalar, dims[axis])
