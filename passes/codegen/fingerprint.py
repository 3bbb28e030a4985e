"""Names a node by its structure, in the same way in every process and on every machine."""

import hashlib
from collections.abc import Hashable
from typing import Any

from ..loops.index import Apply, Index, Lookup, Symbol, Var
from ..loops.nodes import Node
from .likeness import Likeness

_DIGITS = 24


class Fingerprint(Likeness):
    """Unlike `key` of a Likeness, `digest` depends neither on serial numbers nor on the names of sizes."""

    def __init__(self, node: Node) -> None:
        self.symbols: dict[Symbol, int] = {}
        super().__init__(node)
        self.digest = hashlib.sha256(repr(self.key).encode()).hexdigest()[:_DIGITS]

    def _describe(self, value: Any) -> Hashable:
        match value:
            case Index():
                return tuple((factor, self._describe(atoms)) for atoms, factor in value.terms.items())
            case Symbol():
                return "size", self.symbols.setdefault(value, len(self.symbols)), value.minimum, value.example
            case Var():
                return "loop", value.name, self._describe(value.extent)
            case Apply():
                return value.function, self._describe(value.operands)
            case Lookup():
                return "lookup", self._describe((value.value, value.extent))
        return super()._describe(value)
