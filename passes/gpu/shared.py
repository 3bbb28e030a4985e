"""Memory that the threads of a workgroup share, and reductions across those threads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value, element_type, mlir_type
from ..loops import dtypes
from ..loops.index import Index

if TYPE_CHECKING:
    from .emitter import GpuEmitter

_MOST_PARTNERS = 16


class Shared:
    """An array. Values of another type of the same size are stored as their bits."""

    def __init__(self, g: GpuEmitter, length: int, dtype: str) -> None:
        self._g = g
        self.length = length
        self.dtype = dtype
        self.name = g.fresh()
        self.type = f"memref<{length}x{element_type(dtype)}, #gpu.address_space<workgroup>>"
        g.shared_bytes += length * dtypes.SIZES[dtype]
        g.prologue.append(f"{self.name} = memref.alloc() alignment = 16 : {self.type}")

    def _place(self, position: Index, step: int = 0) -> str:
        # The constant is added after widening, so that it becomes the instruction's own offset.
        g, constant = self._g, position.terms.get((), 0)
        if (key := ("shared", base := position - constant)) not in g.known:
            g.known[key] = convert(g, g.index(base), "index")
        start, offset = g.known[key], constant + step
        return f"{self.name}[{operation(g, 'add', start, g.constant(offset)) if offset else start}]"

    def _vector_suffix(self, width: int) -> str | None:
        """SPIR-V cannot reach an array of scalars by vectors; its drivers merge the accesses."""
        if width == 1 or self._g.device.api != "cuda":
            return None
        alignment = min(16, width * dtypes.SIZES[self.dtype])
        return f"alignment = {alignment} : {self.type}, {mlir_type(self.dtype, width)}"

    def load(self, position: Index, width: int = 1, dtype: str | None = None) -> Value:
        """`position` is a multiple of `width`."""
        g = self._g
        if suffix := self._vector_suffix(width):
            value = g.op(f"vector.load {self._place(position)} {suffix}", self.dtype, width)
        else:
            places = [self._place(position, step) for step in range(width)]
            value = g.from_elements(
                [g.op(f"memref.load {place} : {self.type}", self.dtype) for place in places]
            )
        return g.bits_as(value, dtype or self.dtype)

    def store(self, position: Index, value: Value) -> None:
        g = self._g
        value = g.bits_as(value, self.dtype)
        if suffix := self._vector_suffix(value.width or 1):
            g.line(f"vector.store {value}, {self._place(position)} {suffix}")
            return
        for step, element in enumerate(g.elements(value)):
            g.line(f"memref.store {element}, {self._place(position, step)} : {self.type}")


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
