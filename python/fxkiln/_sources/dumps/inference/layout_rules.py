"""Shape rules of the operations that move or reduce elements."""

import math
from typing import Any

from .rules import Call, rule
from .unknowns import Cell


@rule("view reshape _unsafe_view _reshape_alias")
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


@rule("t transpose permute")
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


@rule("unsqueeze")
def _unsqueeze(call: Call) -> None:
    source = call.args[0]
    call.same_dtype(source)
    if source.dims is not None or call.out.dims:
        dims: list[Any] = list(source.dims or call.solver.rank(source, len(call.out.dims or [0]) - 1))
        dims.insert(call.arg(1, "dim") % (len(dims) + 1), 1)
        call.solver.shape(call.out, dims)


@rule("slice narrow index_select gather")
def _along_one_axis(call: Call) -> None:
    solver, source, axis = call.solver, call.args[0], call.arg(1, "dim", 0)
    call.same_dtype(source)
    index: Any = call.arg(2, "index") if call.name in ("index_select", "gather") else None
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


@rule("sum mean amax amin logsumexp")
def _reduction(call: Call) -> None:
    source, axes = call.args[0], call.arg(1, "dim")
    if call.arg(2, "keepdim", False) and call.out.dims:
        call.solver.rank(source, len(call.out.dims))
    if source.dims is None or axes is None:
        return
    reduced = {axis % len(source.dims) for axis in (axes if isinstance(axes, list | tuple) else [axes])}
    keeps = call.arg(2, "keepdim", False)
    kept = [
        1 if axis in reduced else dim for axis, dim in enumerate(source.dims) if keeps or axis not in reduced
    ]
    call.solver.shape(call.out, kept)


@rule("flatten")
def _flatten(call: Call) -> None:
    source, first = call.args[0], call.arg(1, "start_dim", 0)
    call.same_dtype(source)
    if source.dims is not None and first >= 0 and call.arg(2, "end_dim", -1) == -1:
        call.solver.shape(call.out, [*source.dims[:first], None])


@rule("cat concat stack")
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


@rule("getitem select squeeze repeat unflatten")
def _same_elements(call: Call) -> None:
    # An integer subscript may pick from a tuple, whose parts need not share a dtype.
    if call.name != "getitem" or isinstance(call.args[1], tuple | slice):
        call.same_dtype(call.args[0])


@rule("expand")
def _expand(call: Call) -> None:
    call.same_dtype(call.args[0])
    call.solver.shape(call.out, [None if size == -1 else size for size in call.sizes(1)])
    if call.guess:
        call.same_shape(call.args[0])
