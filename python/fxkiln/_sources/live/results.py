"""Objects among a model's results that are not containers, such as key-value caches."""

import contextlib
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from ..._base.errors import CaptureError
from ..._decompose.symbols import SYMBOLIC_TYPES
from .reachable import attributes_of

_LEAVES = (type(None), Tensor, bool, int, float, str, *SYMBOLIC_TYPES)


def opened(value: Any, notes: list[str]) -> Any:
    """`value` if a module can return it, and otherwise a tuple of what it holds."""
    if isinstance(value, _LEAVES):
        return value
    name, contents = type(value).__name__, None
    if not pytree.tree_is_leaf(value):
        contents = tuple(pytree.tree_leaves(value))
    elif hasattr(value, "__iter__"):
        # In transformers 5.27, a cache cannot list a layer that has a recurrent state instead of keys.
        with contextlib.suppress(AttributeError):
            contents = tuple(value)
    if contents is not None:
        notes.append(f"the model's {name} is returned as a tuple of its contents")
        return contents
    if not (contents := tuple(_tensors_in(value, set()))):
        raise CaptureError(
            f"the model returns a {name}; results must be tensors, numbers or containers of them"
        )
    notes.append(f"the model's {name} is returned as a tuple of the tensors in its attributes")
    return contents


def _tensors_in(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif not (isinstance(value, (*_LEAVES, ModuleType)) or callable(value) or id(value) in seen):
        seen.add(id(value))
        named = value if isinstance(value, Mapping) else attributes_of(value)
        for part in value if isinstance(value, list | tuple) else named.values():
            yield from _tensors_in(part, seen)
