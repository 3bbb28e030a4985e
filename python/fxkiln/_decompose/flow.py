"""Branches and loops, for rules to build on. Each body is a Python function, which is traced once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._graph import control
from .._graph.nodes import PUT_ROW
from . import regions
from .aliasing import same_shape
from .registry import Refusal
from .state import tracer

Tensors = Sequence[Tensor]

# So few steps are better written out: they then fuse with what surrounds them.
_MOST_UNROLLED = 4


class _DrawsInLoop(Refusal):
    pass


def branch(test: Tensor, then: Callable[[], Tensors], otherwise: Callable[[], Tensors]) -> list[Tensor]:
    """Runs one of the two. Their results must agree in dtype and rank, but not in size."""
    recorder, scalars = tracer().recorder, tracer().scalars
    test = test.reshape(()).bool().long()
    sides, own_regions = [], []
    for side in (then, otherwise):
        with recorder.entering() as region:
            results = list(side())
            sides.append((results, [recorder.read(result) for result in results]))
        own_regions.append(region)
    (first, first_nodes), (second, second_nodes) = sides
    if [(x.dtype, x.dim()) for x in first] != [(x.dtype, x.dim()) for x in second]:
        raise Refusal("its branches must return tensors of the same dtypes and ranks")
    merged: dict[tuple[str, str], Any] = {}

    def size_of(one: Any, other: Any) -> Any:
        if same_shape([one], [other]) and scalars.is_visible(one) and scalars.is_visible(other):
            return one
        if (key := (str(one), str(other))) not in merged:
            merged[key] = recorder.sizes.new_size(example=max(map(recorder.sizes.example, (one, other))))
        return merged[key]

    blanks = [
        recorder.blank(list(map(size_of, x.shape, y.shape)), x.dtype)
        for x, y in zip(first, second, strict=True)
    ]
    places = {str(size): (n, axis) for n, x in enumerate(blanks) for axis, size in enumerate(x.shape)}
    names = {recorder.sizes.name_of(size): places[str(size)] for size in merged.values()}
    arguments: Any = (test, ([], first_nodes), ([], second_nodes), [], names)
    recorder.record(control.branch, arguments, {}, blanks, regions=own_regions)
    for size in merged.values():
        scalars.adopt(size)
    return blanks


def _loop(
    count: Any, carried: Tensors, body: Callable[[Any, Tensors], Tensors], stacks: Sequence[Tensors] = ()
) -> list[Tensor]:
    """The trace of `body` may add to `stacks` more to carry, from zeros: each before and after a step."""
    recorder, draws = tracer().recorder, tracer().draws
    drawn, outer = draws.count, recorder.region
    with recorder.entering() as region:
        step = None if count is None else recorder.sizes.new_size(example=0)
        if step is not None:
            tracer().scalars.adopt(step)
        given = [
            recorder.record(regions.parameter, (), {}, recorder.blank(x.shape, x.dtype)) for x in carried
        ]
        parameters = [recorder.read(x) for x in given]
        for x in given:
            recorder.value(x).storage.region = outer
        results = list(body(step, given))
        if [(x.dtype, x.shape) for x in results] != [(x.dtype, x.shape) for x in carried]:
            raise Refusal("each step must keep the dtypes and shapes of what the loop carries")
        result_nodes = [recorder.read(result) for result in results]
    if draws.count != drawn:
        region.is_abandoned, draws.count = True, drawn
        raise _DrawsInLoop("it draws random numbers in a loop whose length is not fixed")
    name, defines = (None, []) if step is None else (recorder.sizes.name_of(step), [step.node._expr])
    carried = [*carried, *(before.new_zeros(before.shape) for before, _ in stacks)]
    parameters += [recorder.read(before) for before, _ in stacks]
    result_nodes += [recorder.read(after) for _, after in stacks]
    blanks = [recorder.blank(x.shape, x.dtype) for x in carried]
    arguments: Any = (count, name, (parameters, result_nodes), list(carried), [])
    recorder.record(control.loop, arguments, {}, blanks, regions=[region], defines=defines)
    return blanks


def while_loop(
    test: Callable[[Tensors], Tensor], body: Callable[[Tensors], Tensors], carried: Tensors
) -> list[Tensor]:
    """Replaces `carried` by `body(carried)` for as long as `test(carried)` holds, which may be never."""

    def with_test(values: Tensors) -> list[Tensor]:
        return [test(values).reshape(()).bool().long(), *values]

    return _loop(None, with_test(carried), lambda _, given: with_test(body(given[1:])))[1:]


def for_loop(count: Any, body: Callable[[Any, Tensors], Tensors], carried: Tensors) -> list[Tensor]:
    """Replaces `carried` by `body(step, carried)` for each `step`, a symbolic integer, below `count`."""
    return _loop(count, carried, body)


def row_of(x: Tensor, step: Any, dim: int = 0) -> Tensor:
    """`x.select(dim, step)`, for a step that is known to be in range."""
    recorder, dim = tracer().recorder, dim % x.dim()
    row = recorder.blank([*x.shape[:dim], *x.shape[dim + 1 :]], x.dtype)
    return recorder.record(torch.ops.aten.select.int, (x, dim, step), {}, row)


def scan(
    body: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    carried: Tensors,
    sequences: Tensors,
    most_unrolled: int = _MOST_UNROLLED,
) -> tuple[list[Tensor], list[Tensor]]:
    """`body(carried, rows)` gives what to carry on, and a row of each result. Returns the last, and those."""
    count = sequences[0].shape[0]
    if any(x.shape[0] != count for x in sequences):
        raise RuntimeError(f"the sequences differ in length: {[x.shape[0] for x in sequences]}")
    is_fixed = isinstance(count, int) and count > 0
    if not is_fixed or count > most_unrolled:
        try:
            return _scan_in_loop(body, carried, sequences, count)
        except _DrawsInLoop:
            if not is_fixed:
                raise
    tracer().budget.spend(count)
    made = []
    for step in range(count):
        carried, rows = body(carried, [x[step] for x in sequences])
        made.append(rows)
    return list(carried), [torch.stack(rows) for rows in zip(*made, strict=True)]


def _scan_in_loop(
    body: Callable[[Tensors, Tensors], tuple[Tensors, Tensors]],
    carried: Tensors,
    sequences: Tensors,
    count: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """The results are carried too, and each step writes one row. Only the trace tells what they are."""
    recorder, outer = tracer().recorder, tracer().recorder.region
    made: list[Tensors] = []

    def step_of(step: Any, given: Tensors) -> Tensors:
        carried_on, rows = body(given, [row_of(x, step) for x in sequences])
        for row in rows:
            if not all(tracer().scalars.is_visible(size, outer) for size in row.shape):
                raise Refusal("the size of a step's result depends on that step's values")
            whole = recorder.record(regions.parameter, (), {}, recorder.blank([count, *row.shape], row.dtype))
            made.append((whole, recorder.record(PUT_ROW, (whole, row, step), {}, recorder.blank_like(whole))))
        return carried_on

    results = _loop(count, carried, step_of, made)
    return results[: len(carried)], results[len(carried) :]
