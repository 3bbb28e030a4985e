"""Takes a call's arguments apart, and puts its results together, as a signature's trees say."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._errors import CallError
from .._signature import Tree
from .dtypes import spell_names


class Record(dict[Any, Any]):
    """Stands in for a result class whose module is not imported: fields by name, key or position."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


def bind(parameters: Tree, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The leaves of a call's arguments, in the signature's order."""
    names = parameters.keys
    if len(args) > len(names):
        raise CallError(f"expected {len(names)} arguments ({spell_names(names)}), got {len(args)}")
    values: dict[Any, Any] = dict(zip(names, args, strict=False))
    for name, value in kwargs.items():
        if name in values:
            raise CallError(f"argument {name!r} is given twice")
        if name not in names:
            raise CallError(f"unknown argument {name!r}; the arguments are {spell_names(names)}")
        values[name] = value
    if len(values) < len(names):
        missing = spell_names(name for name in names if name not in values)
        raise CallError(f"expected {len(names)} arguments, got {len(values)}: missing {missing}")
    leaves: list[Any] = []
    for key, child in zip(names, parameters.children, strict=True):
        _flatten(child, values[key], str(key), leaves)
    return leaves


def flatten(tree: Tree, value: Any, place: str = "result") -> list[Any]:
    leaves: list[Any] = []
    _flatten(tree, value, place, leaves)
    return leaves


def _flatten(tree: Tree, value: Any, place: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(value)
        return
    keys = tree.keys or range(len(tree.children))
    for key, child, item in zip(keys, tree.children, _items(tree, value, place), strict=True):
        _flatten(child, item, f"{place}[{key!r}]", leaves)


def _items(tree: Tree, value: Any, place: str) -> Sequence[Any]:
    got = type(value).__name__
    if tree.kind in ("dict", "object") and isinstance(value, Mapping):
        if value.keys() != set(tree.keys):
            raise CallError(f"{place}: expected the keys {list(tree.keys)}, got {list(value)}")
        return [value[key] for key in tree.keys]
    if tree.kind != "dict" and isinstance(value, tuple | list):
        if len(value) != len(tree.children):
            raise CallError(f"{place}: expected {len(tree.children)} items, got a {got} of {len(value)}")
        return value
    if tree.kind == "object" and tree.keys and all(hasattr(value, str(key)) for key in tree.keys):
        return [getattr(value, str(key)) for key in tree.keys]
    raise CallError(f"{place}: expected a {tree.name or tree.kind} of {len(tree.children)}, got {got}")


def build(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    items = [next(leaves) if child.kind == "leaf" else build(child, leaves) for child in tree.children]
    if tree.kind == "tuple":
        return tuple(items)
    if tree.kind == "list":
        return items
    fields: dict[Any, Any] = dict(zip(tree.keys or range(len(items)), items, strict=True))
    if tree.kind == "dict":
        return fields

    kind = _loaded_class(tree.name)
    try:
        if issubclass(kind, tuple):
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if dataclasses.is_dataclass(kind):
            return kind(**fields)
        return kind(fields) if issubclass(kind, Mapping) else Record(fields)  # type: ignore[call-arg]
    except TypeError:
        return Record(fields)


def _loaded_class(name: str) -> Any:
    """Never imports: the class's module may need torch, and its name comes from a file."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else Record
