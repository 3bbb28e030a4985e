"""Reads two bf16 neighbours as the one word that they are in memory."""

from dataclasses import dataclass

from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, load, walk
from ..loops.index import Index, as_index, exact_quotient


@dataclass(eq=False)
class Words(Buffer):
    """The memory of the bf16 buffer that it `overwrites`. Only planners and kernels see one."""


def in_words(value: Expr) -> Expr:
    return word_reader([value])(value)


def word_reader(values: list[Expr]) -> Rewriter:
    """Makes one load of each pair that is a word in memory."""
    aliases: dict[Buffer, Words] = {}
    loads: dict[Expr, Expr] = {}
    for pair in (each for each in walk(values) if each.op == "pair"):
        if (word := _word_of(*pair.args)) is not None:
            source = pair.args[0].buffer
            alias = aliases.setdefault(
                source, Words((source.numel // 2,), "f32", source.role, overwrites=source)
            )
            loads[pair] = load(alias, [word])
    return Rewriter(exprs=loads)


def _word_of(first: Expr, second: Expr) -> Index | None:
    if first.op != "load" or second.op != "load" or first.buffer is not second.buffer:
        return None
    is_next = first.buffer.dtype == "bf16" and second.address == first.address + 1
    return exact_quotient(first.address, as_index(2)) if is_next else None
