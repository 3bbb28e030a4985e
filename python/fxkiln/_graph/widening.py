"""Runs a half-precision graph in wider types, as its reference does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.dtypes import HALVES
from .specs import HALF

aten = torch.ops.aten

TO_SINGLE = dict.fromkeys(HALF, torch.float32)
TO_DOUBLE = dict.fromkeys((*HALF, torch.float32), torch.float64)


def uses_half(module: fx.GraphModule) -> bool:
    return any(getattr(node.meta.get("type"), "dtype", "") in HALVES for node in module.graph.nodes)


def can_widen(module: fx.GraphModule) -> bool:
    """A graph that reinterprets bits needs its narrow types."""
    return not module.graph.find_nodes(op="call_function", target=aten.view.dtype)


def widened(structure: Any, types: Mapping[torch.dtype, torch.dtype] = TO_SINGLE) -> Any:
    """`structure`, with its tensors and dtypes converted as `types` says."""

    def leaf(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(types[value.dtype]) if value.dtype in types else value
        return types.get(value, value) if isinstance(value, torch.dtype) else value

    return pytree.tree_map(leaf, structure)


class Widened(TorchDispatchMode):
    """Every operation sees the dtypes that `types` maps its own to."""

    def __init__(self, types: Mapping[torch.dtype, torch.dtype] = TO_SINGLE) -> None:
        super().__init__()
        self.types = types

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not aten.view.dtype:
            args, kwargs = widened((args, kwargs), self.types)
        return func(*args, **(kwargs or {}))
