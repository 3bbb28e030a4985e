"""Takes a call's arguments apart, and puts its results together, as a signature's trees say."""

import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.dtypes import spell_names
from .._base.errors import CallError
from .._base.signature import Signature, Tree
from .tensors import DeviceTensor, as_array, is_torch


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
    values = args
    if kwargs or len(args) != len(names):
        try:
            values = [*args, *[kwargs[name] for name in names[len(args) :]]]  # type: ignore[index]
        except KeyError:
            values = ()
        if not len(values) == len(names) == len(args) + len(kwargs):
            raise _mismatch(names, args, kwargs)
    leaves: list[Any] = []
    for position, child in enumerate(parameters.children):
        if child.kind == "leaf":
            leaves.append(values[position])
        else:
            _flatten(child, values[position], str(names[position]), leaves)
    return leaves


def _mismatch(names: Sequence[str | int], args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallError:
    if len(args) > len(names):
        return CallError(f"expected {len(names)} arguments ({spell_names(names)}), got {len(args)}")
    for name in kwargs:
        if name in names[: len(args)]:
            return CallError(f"argument {name!r} is given twice")
        if name not in names:
            return CallError(f"unknown argument {name!r}; the arguments are {spell_names(names)}")
    missing = spell_names(name for name in names[len(args) :] if name not in kwargs)
    return CallError(f"expected {len(names)} arguments, got {len(args) + len(kwargs)}: missing {missing}")


def flatten(tree: Tree, value: Any, place: str = "result") -> list[Any]:
    leaves: list[Any] = []
    _flatten(tree, value, place, leaves)
    return leaves


def _flatten(tree: Tree, value: Any, place: str, leaves: list[Any]) -> None:
    if tree.kind == "leaf":
        leaves.append(value)
        return
    items = _items(tree, value, place)
    for position, child in enumerate(tree.children):
        if child.kind == "leaf":
            leaves.append(items[position])
        else:
            key = tree.keys[position] if tree.keys else position
            _flatten(child, items[position], f"{place}[{key!r}]", leaves)


def _items(tree: Tree, value: Any, place: str) -> Sequence[Any]:
    got = type(value).__name__
    if tree.kind == "complex":
        return [_as_pairs(value, place)]
    if tree.kind == "number":
        return [np.array(value)]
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
    if tree.kind == "complex":
        return _as_complex(items[0])
    if tree.kind == "number":
        return (items[0] if is_torch(items[0]) else as_array(items[0])).item()
    fields: dict[Any, Any] = dict(zip(tree.keys or range(len(items)), items, strict=True))
    if tree.kind == "dict":
        return fields

    kind = _loaded_class(tree.name)
    try:
        if issubclass(kind, tuple):
            return kind._make(items) if hasattr(kind, "_make") else kind(items)
        if dataclasses.is_dataclass(kind):
            return _in_order(kind(**fields), fields)  # type: ignore[operator]
        return kind(fields) if issubclass(kind, Mapping) else Record(fields)  # type: ignore[call-arg]
    except TypeError:
        return Record(fields)


def _in_order(made: Any, keys: Iterable[Any]) -> Any:
    """A result of transformers' can be read by position, and a field that was set late comes last."""
    for key in keys if isinstance(made, OrderedDict) else ():
        if key in made:
            made.move_to_end(key)
    return made


def _as_pairs(value: Any, place: str) -> Any:
    if is_torch(value) and value.is_complex():
        return sys.modules["torch"].view_as_real(value.resolve_conj())
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "c":
        return np.asarray(value)[..., None].view(value.real.dtype)
    if isinstance(value, DeviceTensor):
        return value
    raise CallError(
        f"{place}: expected a complex tensor, got {getattr(value, 'dtype', type(value).__name__)}"
    )


def _as_complex(pairs: Any) -> Any:
    """Device tensors, and NumPy arrays in half precision, have no complex type and stay as they are."""
    if is_torch(pairs):
        return sys.modules["torch"].view_as_complex(pairs.contiguous())
    if isinstance(pairs, np.ndarray) and pairs.itemsize >= 4:
        return np.ascontiguousarray(pairs).view(f"c{2 * pairs.itemsize}")[..., 0]
    return pairs


def _loaded_class(name: str) -> Any:
    """Never imports: the class's module may need torch, and its name comes from a file."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else Record


def arguments(signature: Signature, inputs: Sequence[Any]) -> list[Any]:
    """Positional arguments, nested as the source's are, from the flat non-constant inputs."""
    given = iter(inputs)
    leaves = iter([spec.value if spec.kind == "constant" else next(given) for spec in signature.inputs])
    return [build(child, leaves) for child in signature.input_tree.children]
