"""What every grammar is parsed into: names, literals and the *spelling* of each operation."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._base.errors import ReadError
from ..._base.signature import Size, Symbol
from . import limits


@dataclass(frozen=True)
class Ref:
    """The value of a parameter or an earlier statement."""

    name: str


@dataclass(frozen=True)
class OpName:
    """An operation passed as an argument to another."""

    target: str


@dataclass(frozen=True)
class Shaped:
    """A tensor's type. An option that gives sizes alone leaves `dtype` open."""

    dtype: str | None
    shape: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None
    storage_offset: int = 0


@dataclass(frozen=True)
class Integer:
    """An integer that may vary between calls. Without a `value`, it is a symbol of its own."""

    value: Size | None = None
    example: int | None = None


@dataclass(frozen=True)
class Fixed:
    """An argument that the graph was specialised to."""

    value: Any


Type = Shaped | Integer | Fixed


@dataclass
class Parameter:
    name: str
    line: int
    type: Type | None = None


@dataclass
class Attribute:
    """A tensor that the graph reads from its module. `value` is set if the dump holds it."""

    line: int
    type: Shaped | None = None
    value: Any = None
    aliases: tuple[str, ...] = ()
    is_constant: bool = False  # Part of the program, not of the model's state.
    is_of_layer: bool = False  # A layer's repr gives sizes, but no dtype.


@dataclass(frozen=True)
class Layer:
    """A submodule, as its repr describes it."""

    text: str
    line: int | None


Kind = Literal["call_function", "call_method", "call_module", "get_attr"]


@dataclass
class Statement:
    name: str
    kind: Kind
    target: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: int
    type: Type | None = None
    model: str = ""


@dataclass
class SourceProgram:
    line: int
    name: str = ""
    parameters: list[Parameter] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    result: Any = None
    result_line: int = 0
    children: dict[str, "SourceProgram"] = field(default_factory=dict)
    attributes: dict[str, Attribute] = field(default_factory=dict)
    layers: dict[str, Layer] = field(default_factory=dict)
    symbols: dict[str, Symbol] = field(default_factory=dict)
    training: bool | None = None
    autocast: bool = False
    notes: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    size: int = 0
    # How many operations the dump spells out, where this program is made by unrolling them.
    spelled_out: int | None = None
    _names: dict[str, int] = field(default_factory=dict, repr=False)
    _parameters: dict[str, Parameter] = field(default_factory=dict, repr=False)

    def parameter(self, name: str) -> Parameter | None:
        return self._parameters.get(name)

    def add_parameter(self, name: str, line: int, type: Type | None = None) -> Ref:
        name = self._unique(name, line)
        self._parameters[name] = Parameter(name, line, type)
        self.parameters.append(self._parameters[name])
        return Ref(name)

    def add(
        self,
        name: str,
        kind: Kind,
        target: str,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
        *,
        line: int,
        type: Type | None = None,
        model: str = "",
    ) -> Ref:
        name = self._unique(name, line)
        self.statements.append(Statement(name, kind, target, args, kwargs or {}, line, type, model))
        return Ref(name)

    def reserve(self, line: int, nodes: int = 1) -> None:
        self.size += nodes
        if self.size > limits.NODES:
            raise ReadError(f"the graph has more than {limits.NODES:,} nodes, which is the limit", line=line)
        if self.spelled_out is not None:
            limit = limits.UNROLLED_NODES + limits.UNROLLED_NODES_FOR_EACH * self.spelled_out
            if self.size > limit:
                raise ReadError(
                    f"calls and loops unroll the graph to more than {limit:,} nodes, "
                    "which is the limit for a dump of this length",
                    line=line,
                )

    def _unique(self, name: str, line: int) -> str:
        self.reserve(line)
        # Names reach generated Python code and MLIR, so nothing but an identifier may pass.
        stem = name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_leaves(item, change) for item in value)
    if isinstance(value, dict):
        return {key: map_leaves(item, change) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*map_leaves([value.start, value.stop, value.step], change))
    return change(value)


def map_refs(value: Any, change: Callable[[Ref], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, Ref) else leaf)


def refs(value: Any) -> Iterator[Ref]:
    found: list[Ref] = []
    map_refs(value, found.append)
    return iter(found)


def check_size(value: Any, line: int) -> Any:
    """Refuse a value that nests too deeply, or that has grown by holding itself repeatedly."""
    level, total = [value], 0
    for _ in range(limits.NESTING):
        following: list[Any] = []
        for item in level:
            if isinstance(item, list | tuple | dict):
                following += item.values() if isinstance(item, dict) else item
                if total + len(following) > limits.NODES:
                    raise ReadError(f"a value has more than {limits.NODES:,} items", line=line)
        if not following:
            return value
        level, total = following, total + len(following)
    raise ReadError(f"a value nests more than {limits.NESTING} deep, which is the limit", line=line)


def abridged(names: list[str], count: int = 4) -> str:
    more = f" and {len(names) - count} more" if len(names) > count else ""
    return ", ".join(names[:count]) + more


def truncated(reason: str, line: int) -> ReadError:
    return ReadError(f"the dump is truncated: {reason}", line=line)
