"""PyTorch's operators for control flow: how each is traced, and how eager runs its copy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import flow
from .flex_attention import flex_attention
from .registry import Refusal
from .state import tracer

Function = Callable[..., Any]


class Operator(NamedTuple):
    """Both take the operator's arguments, with a function in place of each graph."""

    trace: Function
    run: Function


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
        raise Refusal(f"it passes on a {type(value).__name__}, which is not a tensor or a number")
    is_real = isinstance(value, float | torch.SymFloat)
    return torch.full((), value, dtype=torch.float64 if is_real else None)  # type: ignore[arg-type]


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    """Numbers cross the edge of a body as tensors, complex tensors as pairs, and None does not."""
    tensors = [_as_tensor(value) for value in values if value is not None]
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]


def _like(values: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Undoes `_tensors`."""

    def restored(value: Any, tensor: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return tracer().scalars.item(tensor)
        return torch.view_as_complex(tensor) if value.is_complex() else tensor

    given = iter(tensors)
    return [None if value is None else restored(value, next(given)) for value in values]


def _trace_cond(test: Any, then: Function, otherwise: Function, operands: Sequence[Any]) -> Any:
    returned: list[Any] = []

    def side(function: Function) -> list[Tensor]:
        returned.append(function(*operands))
        return _tensors(_listed(returned[-1]))

    tensors = flow.branch(_as_tensor(test), lambda: side(then), lambda: side(otherwise))
    first, second = ([value is None for value in _listed(each)] for each in returned)
    if first != second:
        raise Refusal("one of its branches returns None where the other does not")
    results = _like(_listed(returned[0]), tensors)
    return tuple(results) if isinstance(returned[0], list | tuple) else results[0]


def _run_cond(test: Any, then: Function, otherwise: Function, operands: Sequence[Any]) -> Any:
    return (then if test else otherwise)(*operands)


def _trace_while(test: Function, body: Function, carried: Sequence[Any], shared: Sequence[Any]) -> Any:
    results = flow.while_loop(
        lambda given: _as_tensor(_listed(test(*_like(carried, given), *shared))[0]),
        lambda given: _tensors(_listed(body(*_like(carried, given), *shared))),
        _tensors(carried),
    )
    return tuple(_like(carried, results))


def _run_while(test: Function, body: Function, carried: Sequence[Any], shared: Sequence[Any]) -> Any:
    carried = [x.clone() if isinstance(x, Tensor) else x for x in carried]
    while _listed(test(*carried, *shared))[0]:
        carried = _listed(body(*carried, *shared))
    return tuple(carried)


def _trace_stacking_while(
    test: Function, body: Function, carried: Sequence[Any], shared: Sequence[Any]
) -> Any:
    """What each step gave, or else what it started from. The loop runs twice, since the first only counts."""
    count, *_ = _trace_while(
        lambda _, *rest: test(*rest),
        lambda n, *rest: [n + 1, *_listed(body(*rest))],
        [_as_tensor(0), *carried],
        shared,
    )
    length = tracer().scalars.size(count.clamp(min=1), least=1)

    def step(given: Sequence[Tensor], _: Any) -> tuple[list[Tensor], list[Tensor]]:
        after = flow.branch(
            count > 0, lambda: _tensors(_listed(body(*_like(carried, given), *shared))), lambda: given
        )
        return after, after

    return tuple(flow.scan(step, _tensors(carried), [torch.arange(length)])[1])


def _run_stacking_while(test: Function, body: Function, carried: Sequence[Any], shared: Sequence[Any]) -> Any:
    steps = []
    while _listed(test(*carried, *shared))[0]:
        steps.append(carried := _listed(body(*carried, *shared)))
    return tuple(
        torch.stack(list(map(torch.as_tensor, rows))) for rows in zip(*steps or [list(carried)], strict=True)
    )


def _trace_scan(
    body: Function, carried: Sequence[Any], sequences: Sequence[Any], shared: Sequence[Any]
) -> Any:
    made: list[Any] = []

    def step(given: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = _listed(body(*_like(carried, given), *_like(sequences, rows), *shared))
        made[:] = [x if x is None else _as_tensor(x) for x in results[len(carried) :]]
        return _tensors(results[: len(carried)]), _tensors(made)

    last, stacked = flow.scan(step, _tensors(carried), _tensors(sequences))
    return (*_like(carried, last), *_like(made, stacked))


def _run_scan(body: Function, carried: Sequence[Any], sequences: Sequence[Any], shared: Sequence[Any]) -> Any:
    count, length, made = len(carried), len(sequences[0]), []
    # With no rows, one of zeros still shows what the results are like.
    for rows in zip(*(x if length else x.new_zeros(1, *x.shape[1:]) for x in sequences), strict=True):
        results = _listed(body(*carried, *rows, *shared))
        carried = results[:count] if length else carried
        made.append(results[count:])
    columns = zip(*made, strict=True)
    return (*carried, *(None if rows[0] is None else torch.stack(rows)[:length] for rows in columns))


def _mapping(scan: Function) -> Function:
    return lambda body, sequences, shared: scan(body, [], sequences, shared)


def _accumulating(scan: Function) -> Function:
    """In order, which for an associative function is one of the right answers."""

    def accumulate(combine: Function, sequences: Sequence[Tensor], shared: Sequence[Any]) -> Any:
        first, rest = [x[0] for x in sequences], [x[1:] for x in sequences]
        later = scan(lambda *given: _listed(combine(*given)) * 2, first, rest, shared)[len(first) :]
        return tuple(torch.cat([x[:1], y]) for x, y in zip(sequences, later, strict=True))

    return accumulate


def _run_map(body: Function, sequences: Sequence[Any], shared: Sequence[Any]) -> Any:
    return _run_scan(body, [], sequences, shared)


def _run_associative_scan(combine: Function, sequences: Sequence[Tensor], shared: Sequence[Any]) -> Any:
    return _accumulating(_run_scan)(combine, sequences, shared)


OPERATORS = {
    "flex_attention": Operator(flex_attention, flex_attention),
    "cond": Operator(_trace_cond, _run_cond),
    "while_loop": Operator(_trace_while, _run_while),
    "while_loop_stack_output": Operator(_trace_stacking_while, _run_stacking_while),
    "scan": Operator(_trace_scan, _run_scan),
    "map_impl": Operator(_mapping(_trace_scan), _run_map),
    "associative_scan": Operator(_accumulating(_trace_scan), _run_associative_scan),
}
