"""Recognises nodes that differ only in their buffers, so a repeated layer is planned and generated once."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from ..loops.buffer import Buffer
from ..loops.expr import Expr
from ..loops.index import Index


class Likeness:
    """Nodes with one `key` have one kernel, with their `buffers` in corresponding places."""

    def __init__(self, *values: object) -> None:
        """`values` are a node, and anything else that its kernel depends on."""
        self.buffers: dict[Buffer, int] = {}
        self._exprs: dict[Expr, int] = {}
        self._parts: list[Hashable] = []
        self.key = (self._describe(values), *self._parts)

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, Expr):
            if value not in self._exprs:
                detail = repr(value.detail) if value.op == "const" else value.detail
                self._parts.append(
                    (value.op, value.dtype, self._describe((detail, value.args, value.indices)))
                )
                self._exprs[value] = len(self._parts)
            return self._exprs[value]
        if isinstance(value, Buffer):
            if value not in self.buffers:
                storage, shape = map(self._describe, (value.overwrites and value.storage, value.shape))
                self._parts.append((shape, value.dtype, value.role, value.order, storage))
                self.buffers[value] = len(self._parts)
            return "buffer", self.buffers[value]
        if isinstance(value, Index):
            return value.key, self._describe([atom.value for atom in value.lookups])
        if isinstance(value, list | tuple):
            return tuple(self._describe(item) for item in value)
        if is_dataclass(value):
            parts = [getattr(value, item.name) for item in fields(value) if item.name != "origins"]
            return type(value).__name__, self._describe(parts)
        return value  # type: ignore[no-any-return]
