"""How the threads of a workgroup show each other values, and reduce across them."""

from collections.abc import Sequence
from functools import partial, reduce

from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops import dtypes
from ..loops.index import Index
from .emitter import GpuEmitter
from .shared import Shared

_MOST_PARTNERS = 16


def _word(dtype: str) -> str:
    return dtype if dtype != "bool" and dtypes.SIZES[dtype] >= 4 else "i32"


def publish(g: GpuEmitter, values: Sequence[Value]) -> Shared:
    """Shows every thread the others' values, of one type: value n of thread t is at n * threads + t."""
    key = (len(values), word := _word(values[0].dtype))
    if key not in g.scratch:
        g.scratch[key] = Shared(g, len(values) * g.threads, word)
    g.barrier()
    for n, value in enumerate(values):
        g.scratch[key].store(
            g.thread + n * g.threads, convert(g, value, word) if word != value.dtype else value
        )
    g.barrier()
    return g.scratch[key]


def published(g: GpuEmitter, board: Shared, position: Index, dtype: str) -> Value:
    value = board.load(position)
    return value if dtype == board.dtype else convert(g, value, dtype)


def reduce_across(
    g: GpuEmitter, reduction: str, values: Sequence[Value], team: int, stride: int = 1
) -> list[Value]:
    """Gives each of `team` threads, `stride` apart, the team's totals. The whole workgroup must get here."""
    values, end, dtype = list(values), stride * team, values[0].dtype
    while stride < min(end, g.device.subgroup) and dtypes.SIZES[dtype] == 4:
        values = [g.combine(reduction, value, g.exchange(value, stride)) for value in values]
        stride *= 2
    while stride < end:
        partners = min(end // stride, _MOST_PARTNERS)
        first = g.thread // (stride * partners) * (stride * partners) + g.thread % stride
        board = publish(g, values)
        values = [
            reduce(
                partial(g.combine, reduction),
                [published(g, board, first + (n * g.threads + p * stride), dtype) for p in range(partners)],
            )
            for n in range(len(values))
        ]
        stride *= partners
    return values
