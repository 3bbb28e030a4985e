"""Dataclasses to and from JSON, guided by their annotations."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")
_NESTED = (list, dict)


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_plain, separators=(",", ":")).encode()


def decode(kind: type[T], data: bytes) -> T:
    """Raises ValueError or TypeError if `data` does not describe a `kind`."""
    return typing.cast(T, _build(kind, json.loads(data)))


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return repr(value)


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def _parts_of(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return typing.get_origin(kind), typing.get_args(kind)


def _build(kind: Any, value: Any) -> Any:
    if type(value) not in _NESTED or kind is Any:
        return value
    origin, parts = _parts_of(kind)
    if origin in (types.UnionType, typing.Union):
        return _build(parts[0], value)
    if origin in (tuple, list):
        return origin([_build(parts[0], item) for item in value])
    if not isinstance(value, dict):
        raise TypeError(f"expected {kind}, found a list")
    if origin is dict:
        return {key: _build(parts[1], item) for key, item in value.items()}
    fields = _field_types(kind)
    return kind(**{name: _build(fields[name], item) for name, item in value.items() if name in fields})
