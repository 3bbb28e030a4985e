"""Where each field of a dataclass goes in the text. A new kind of node or plan needs nothing else."""

import dataclasses
import functools
import typing
from typing import Any, Literal, NamedTuple

from ..control import Control
from ..expr import Expr
from ..index import Var
from ..nodes import AlongAxis, Nest, Node, Plan, Product, Store

# header: in `with Kind(...)`. named: `field = ...` in its body. stores, blocks: the body's other statements.
Place = Literal["header", "named", "stores", "blocks"]

_ABSTRACT = (Node, Control, Nest, AlongAxis, Product, Plan)
# These would crowd the header, so they open the body.
REMARKS = ("origins", "plan")


class Field(NamedTuple):
    name: str
    hint: Any
    place: Place
    default: Any  # dataclasses.MISSING if it has none.
    is_positional: bool  # It is one of the loops that the header starts with.


@functools.cache
def fields_of(kind: type) -> tuple[Field, ...]:
    hints, found, leads = typing.get_type_hints(kind), [], True
    for item in sorted(dataclasses.fields(kind), key=lambda item: item.kw_only is True):
        hint = hints[item.name]
        default = item.default if item.default_factory is dataclasses.MISSING else item.default_factory()
        leads = leads and hint in (Var, tuple[Var, ...])
        found.append(Field(item.name, hint, _place(item.name, hint), default, leads))
    return tuple(found)


def _place(name: str, hint: Any) -> Place:
    item = item_hint(hint)
    if item is Store:
        return "stores"
    if item in (Expr, Expr | None) or name in REMARKS:
        return "named"
    return "blocks" if typing.get_origin(hint) is list and dataclasses.is_dataclass(item) else "header"


def item_hint(hint: Any) -> Any:
    """That of a list's items, or else the hint itself."""
    return typing.get_args(hint)[0] if typing.get_origin(hint) is list else hint


def kinds_of(base: type) -> dict[str, type]:
    """The classes that may stand where `base` is expected, among those that have been imported."""
    kinds = {} if base in _ABSTRACT else {base.__name__: base}
    subclasses: list[type] = base.__subclasses__()
    for subclass in subclasses:
        kinds |= kinds_of(subclass)
    return kinds
