"""Nested arguments and results as flat leaves and a `Tree`."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from .._base.signature import Tree

Wrapping = Literal["complex", "number"]


def flatten(value: Any, opened: Callable[[Any], Any] = lambda leaf: leaf) -> tuple[list[Any], Tree]:
    """`opened` may return a container to stand for an object that is none."""
    leaves: list[Any] = []

    def visit(item: Any) -> Tree:
        name = f"{type(item).__module__}:{type(item).__qualname__}"
        if isinstance(item, Mapping):
            children = tuple(map(visit, item.values()))
            if type(item).__module__.startswith(("builtins", "torch.fx")):
                return Tree("dict", children, tuple(item))
            return Tree("object", children, tuple(item), name)
        if isinstance(item, tuple) and (fields := _field_names(item)):
            return Tree("object", tuple(map(visit, item)), fields, name)
        if isinstance(item, list | tuple):
            return Tree("list" if isinstance(item, list) else "tuple", tuple(map(visit, item)))
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = tuple(field.name for field in dataclasses.fields(item))
            return Tree("object", tuple(visit(getattr(item, field)) for field in fields), fields, name)
        if (contents := opened(item)) is not item:
            return visit(contents)
        leaves.append(item)
        return Tree()

    return leaves, visit(value)


def _field_names(item: tuple[Any, ...]) -> tuple[str, ...]:
    # PyTorch's own result tuples, such as (values, indices), have only __match_args__.
    return tuple(getattr(item, "_fields", None) or getattr(item, "__match_args__", ()))


def leaf_names(tree: Tree, prefix: str = "") -> Iterator[str]:
    """A dotted path for each leaf."""
    if tree.kind in ("leaf", "complex", "number"):
        yield prefix
        return
    for index, child in enumerate(tree.children):
        key = tree.keys[index] if tree.keys else index
        yield from leaf_names(child, f"{prefix}.{key}" if prefix else str(key))


def wrapped(tree: Tree, kinds: Iterator[Wrapping | None]) -> Tree:
    """`tree` with each leaf inside a node of the next of `kinds`, unless that is None."""
    if tree.kind != "leaf":
        return dataclasses.replace(tree, children=tuple(wrapped(child, kinds) for child in tree.children))
    kind = next(kinds)
    return tree if kind is None else Tree(kind, (tree,))


def refill(example: Any, leaves: Iterator[Any]) -> Any:
    """A structure like `example` that holds `leaves`."""
    if isinstance(example, Mapping):
        items = {key: refill(value, leaves) for key, value in example.items()}
        if dataclasses.is_dataclass(example):
            return type(example)(**items)
        return type(example)(items) if not isinstance(example, defaultdict) else items  # type: ignore[call-arg]
    if isinstance(example, list | tuple):
        parts = [refill(item, leaves) for item in example]
        return type(example)(*parts) if hasattr(example, "_fields") else type(example)(parts)
    if dataclasses.is_dataclass(example) and not isinstance(example, type):
        result = copy.copy(example)
        for field in dataclasses.fields(example):
            object.__setattr__(result, field.name, refill(getattr(example, field.name), leaves))
        return result
    return next(leaves)
