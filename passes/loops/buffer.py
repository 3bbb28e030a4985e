"""Tensors in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from . import dtypes
from .index import ONE, Index, product, recombine, total

# temporary: in the workspace. derived: computed once at load from weights. state: a mutated weight.
# local: private to one workgroup of one kernel. status: the word that failed guards write.
Role = Literal["input", "weight", "state", "literal", "derived", "temporary", "output", "local", "status"]


@dataclass(eq=False)
class Buffer:
    shape: tuple[Index, ...]
    dtype: str
    role: Role = "temporary"
    name: str = ""
    order: tuple[int, ...] | None = None  # Axes from outermost to innermost; None until it is chosen.
    data: bytes = b""  # Of a literal.
    overwrites: Buffer | None = None  # The buffer whose memory this one takes over.
    label: str = ""  # What a text called it.

    def __repr__(self) -> str:
        return self.label or f"{self.name or self.role}{list(self.shape)}{self.dtype}"

    @property
    def numel(self) -> Index:
        return product(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.numel * dtypes.SIZES[self.dtype]

    @property
    def storage(self) -> Buffer:
        found = self
        while found.overwrites:  # In a deep model, the chain is too long for recursion.
            found = found.overwrites
        return found

    @property
    def is_constant(self) -> bool:
        return self.role in ("weight", "literal", "derived")

    def address(self, indices: Sequence[Index]) -> Index:
        stride, terms = ONE, []
        for axis in reversed(self.order or range(len(self.shape))):
            terms.append(indices[axis] * stride)
            stride = stride * self.shape[axis]
        return recombine(total(terms))
