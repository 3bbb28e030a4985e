"""An example call of a model, as flat leaves, and the dimensions that it declares dynamic."""

import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import CaptureError
from ..._base.signature import Tree
from ..._graph import trees
from ..._graph.eager import as_tensor
from .checks import Checks
from .symbolic_builtins import Namespace

_CONSTANTS = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, slice, type(...))


def parameter_names(function: Any, count: int, keywords: Sequence[str]) -> list[str]:
    """Names for `count` positional arguments, then `keywords` in the order of the function's parameters."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return [*(f"arg{index}" for index in range(count)), *keywords]
    try:
        signature.bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError as error:
        raise CaptureError(f"the example arguments do not fit the model: {error}") from error
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
    names += [f"arg{index}" for index in range(len(names), count)]
    order = {name: index for index, name in enumerate(signature.parameters)}
    return names + sorted(keywords, key=lambda name: order.get(name, len(order)))


class Call:
    def __init__(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        names = parameter_names(function, len(args), list(kwargs))
        self._function = function
        self._positional = len(args)
        self._keywords = list(kwargs)
        self._arguments = dict(zip(names, args, strict=False)) | {n: kwargs[n] for n in names[len(args) :]}
        leaves, tree = trees.flatten(self._arguments)
        self.tree: Tree = tree
        self.names = list(trees.leaf_names(tree))
        self.leaves = [_leaf(name, leaf) for name, leaf in zip(self.names, leaves, strict=True)]
        # What earlier traces of this call have learnt, for later ones.
        self.checks = Checks()
        self.shadowed: list[Namespace] = []

    def arguments(self, leaves: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments that hold `leaves` in place of the examples."""
        items = list(trees.refill(self._arguments, iter(leaves)).items())
        return [value for _, value in items[: self._positional]], dict(items[self._positional :])

    def name_of(self, index: int, axis: int | None) -> str:
        """A dimension of a leaf, or the leaf itself."""
        return self.names[index] + ("" if axis is None else f".shape[{axis}]")

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._arguments, (*args, *kwargs.values()), strict=True))

    def dynamic_dimensions(self, dynamic_shapes: Any) -> list[dict[int | None, Any]]:
        """Per leaf, its dynamic dimensions as `torch.export` spells them; an integer's key is None."""
        try:
            return self._dimensions_by_argument(dynamic_shapes)
        except CaptureError:
            if (spread := self._spread(dynamic_shapes)) is None:
                raise
        return self._dimensions_by_argument(spread)

    def _spread(self, dynamic_shapes: Any) -> dict[str, Any] | None:
        """By argument, where `*args` and `**kwargs` have one entry each, as `torch.export` wants them."""
        try:
            signature = inspect.signature(self._function)
        except (TypeError, ValueError):
            return None
        names = list(self._arguments)
        bound = signature.bind(
            *names[: self._positional], **{name: name for name in self._keywords}
        ).arguments
        if isinstance(dynamic_shapes, list | tuple) and len(dynamic_shapes) <= len(bound):
            dynamic_shapes = dict(zip(bound, dynamic_shapes, strict=False))
        if not isinstance(dynamic_shapes, Mapping) or all(isinstance(held, str) for held in bound.values()):
            return None
        spread: dict[Any, Any] = {}
        for parameter, declared in dynamic_shapes.items():
            held = bound.get(parameter, parameter)
            if isinstance(held, tuple) and isinstance(declared, list | tuple) and len(held) == len(declared):
                spread.update(zip(held, declared, strict=True))
            elif isinstance(held, dict) and isinstance(declared, Mapping):
                spread.update(declared)
            elif isinstance(held, str):
                spread[held] = declared
            elif declared is not None:
                return None
        return spread

    def _dimensions_by_argument(self, dynamic_shapes: Any) -> list[dict[int | None, Any]]:
        if isinstance(dynamic_shapes, list | tuple):
            names = [*list(self._arguments)[: self._positional], *self._keywords]
            if len(dynamic_shapes) > len(names):
                raise CaptureError(
                    f"dynamic_shapes has {len(dynamic_shapes)} entries for {len(names)} arguments"
                )
            dynamic_shapes = dict(zip(names, dynamic_shapes, strict=False))
        declared = _per_leaf(self.tree, dynamic_shapes, "dynamic_shapes")
        return [_dimensions(*entry) for entry in zip(self.names, self.leaves, declared, strict=True)]


def _leaf(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) or (hasattr(value, "__dlpack__") and not isinstance(value, Tensor)):
        try:
            return as_tensor(value)
        except TypeError as error:
            raise CaptureError(
                f"argument {name} holds {value.dtype}, which is not a tensor's dtype"
            ) from error
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise CaptureError(
                f"argument {name} is sparse, nested or quantised; only dense tensors are supported"
            )
        return value.detach()
    if type(value).__name__ == "BlockMask":
        raise CaptureError(
            f"argument {name} is a BlockMask, which holds a Python function\n"
            "  try: let the model hold it, or call create_block_mask inside the model"
        )
    if not isinstance(value, _CONSTANTS):
        raise CaptureError(
            f"argument {name} is a {type(value).__name__}; arguments must be tensors, numbers or strings, "
            "alone or in tuples, lists, mappings and dataclasses"
        )
    return value


def _per_leaf(tree: Tree, declared: Any, path: str) -> Iterator[Any]:
    if tree.kind == "leaf":
        yield declared
        return
    keys = tree.keys or range(len(tree.children))
    if isinstance(declared, list | tuple) and len(declared) == len(keys):
        declared = dict(zip(keys, declared, strict=True))
    if declared is not None and not (isinstance(declared, Mapping) and set(declared) <= set(keys)):
        raise CaptureError(f"{path} is {declared!r}, but the arguments there are {list(keys)}")
    for key, child in zip(keys, tree.children, strict=True):
        yield from _per_leaf(child, (declared and declared.get(key)) or None, f"{path}[{key!r}]")


def _is_dynamic(dim: Any) -> bool:
    return not (dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC)


def _dimensions(name: str, leaf: Any, declared: Any) -> dict[int | None, Any]:
    if declared is None:
        return {}
    if type(leaf) is int and not isinstance(declared, Mapping | list | tuple):
        return {None: declared} if _is_dynamic(declared) else {}
    by_axis = dict(enumerate(declared)) if isinstance(declared, list | tuple) else declared
    if not isinstance(leaf, Tensor) or not isinstance(by_axis, Mapping):
        raise CaptureError(f"dynamic_shapes gives {declared!r} for {name}, which is a {type(leaf).__name__}")
    for axis, dim in by_axis.items():
        if not isinstance(axis, int) or not -leaf.dim() <= axis < leaf.dim():
            raise CaptureError(f"dynamic_shapes names dimension {axis!r} of {name}, which has {leaf.dim()}")
        if _is_dynamic(dim) and not hasattr(dim, "min"):
            raise CaptureError(f"dynamic_shapes gives {dim!r} for {name}; expected a torch.export.Dim")
    return {axis % leaf.dim(): dim for axis, dim in by_axis.items() if _is_dynamic(dim)}
