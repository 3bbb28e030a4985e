"""A product whose operands are as its kernel will find them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..loops.domain import extents_of, indices_of, step_size
from ..loops.index import Index, Var, flatten
from ..loops.nodes import Contraction
from .machine import Machine
from .packing import runs_along
from .words import word_reader

# A longer step between the elements of a row wastes most of each cache line.
_LONGEST_STEP = 64
# So few steps are read in place however far apart they are: each has a cache line of its own.
MOST_STRIDED_STEPS = 8


@dataclass(eq=False)
class Packed(Contraction):
    # `rhs` loads from panels of this many columns. If zero, each unit of work makes its own.
    panel_width: int = field(default=0, kw_only=True)
    # Each element of the operands is a word that holds two bf16 values.
    is_paired: bool = field(default=False, kw_only=True)

    @property
    def multiplied_as(self) -> str:
        return "bf16" if self.is_paired else self.dtype

    @property
    def flops(self) -> int:
        return super().flops * (1 + self.is_paired)

    def in_words(self) -> "Packed":
        """As planners and kernels see it."""
        if not self.is_paired:
            return self
        read = word_reader([self.lhs, self.rhs])
        return replace(self, lhs=read(self.lhs), rhs=read(self.rhs))

    @property
    def copies_rhs(self) -> bool:
        return not self.panel_width

    @property
    def has_lhs_by_columns(self) -> bool:
        return runs_along(self.lhs, self.m) and not runs_along(self.lhs, self.k[-1])

    @property
    def can_read_lhs_in_place(self) -> bool:
        lhs, last = self.lhs, self.k[-1]
        if lhs.op != "load" or lhs.buffer.dtype != self.dtype or lhs.address.lookups:
            return False
        step = row_and_step(lhs.address, self.k)[1]
        if self.m in step.variables or step.stride(last) is None:
            return False
        return step_size(step, last) <= _LONGEST_STEP or last.extent.example <= MOST_STRIDED_STEPS


def packed_dtype(node: Contraction, machine: Machine) -> str:
    """For the right operand. Widening costs nothing beside the multiplications, so weights stay narrow."""
    if node.rhs.op == "load" and node.rhs.buffer.is_constant and node.dtype == "f32":
        stored = node.rhs.buffer.dtype
        if stored == "bf16" or (stored == "f16" and machine.has_f16):
            return stored
    return node.dtype


def row_and_step(address: Index, depth: Sequence[Var]) -> tuple[Index, Index]:
    """`address` as the part that stays fixed over the depth, and the rest."""
    step = Index({m: c for m, c in address.terms.items() if any(a.variables & {*depth} for a in m)})
    return address - step, step


def flat_depth(loops: Sequence[Var]) -> Index:
    return flatten(indices_of(loops), extents_of(loops))
