"""Reads two bf16 neighbours as the one word that they are in memory."""

from dataclasses import dataclass

from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, apply, bitcast, load, walk
from ..loops.index import Index, as_index, exact_quotient


@dataclass(eq=False)
class Words(Buffer):
    """The memory of the bf16 buffer that it `overwrites`. Only planners and kernels see one."""


def pair(first: Expr, second: Expr) -> Expr:
    """The bits of two values that bf16 holds exactly, side by side."""
    return bitcast(apply("shr", bitcast(first, "u32"), 16) | bitcast(second, "u32"), "f32")


def in_words(value: Expr) -> Expr:
    return word_reader([value])(value)


def word_reader(values: list[Expr]) -> Rewriter:
    """Makes one load of each pair that is a word in memory."""
    aliases: dict[Buffer, Words] = {}
    loads: dict[Expr, Expr] = {}
    for value in walk(values):
        if value.op == "bitcast" and len(value.loads) == 2 and (word := _word_of(value)) is not None:
            source = value.loads[0].buffer
            view = Words((source.numel // 2,), "f32", source.role, overwrites=source)
            loads[value] = load(aliases.setdefault(source, view), [word])
    return Rewriter(exprs=loads)


def _word_of(value: Expr) -> Index | None:
    first, second = value.loads
    if first.buffer is not second.buffer or first.buffer.dtype != "bf16" or value is not pair(first, second):
        return None
    return exact_quotient(first.address, as_index(2)) if second.address == first.address + 1 else None
