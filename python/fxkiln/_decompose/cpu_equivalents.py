"""Calls that assume a GPU or exact strides, respelt so that eager runs them on the CPU."""

from typing import Any

import torch

from .rules.gpu_ops import EQUIVALENTS, WIDENING

aten = torch.ops.aten

_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._unsafe_view}
_RESTRIDING = {aten._reshape_alias.default, aten._reshape_alias}


def cpu_equivalent(kind: str, target: Any, args: Any, kwargs: Any) -> tuple[str, Any, Any, Any]:
    if "pin_memory" in kwargs:
        kwargs = {**kwargs, "pin_memory": False}
    changes_dtype = any(isinstance(operand, torch.dtype) for operand in (*args, *kwargs.values()))
    if kind == "call_method":
        if target in ("cuda", "pin_memory"):
            return kind, "cpu", args[:1], {}
        if target == "type" and len(args) > 1 and isinstance(args[1], str):
            return kind, target, (args[0], args[1].replace(".cuda.", "."), *args[2:]), kwargs
        if target in ("view", "view_as") and not changes_dtype and not kwargs:
            return kind, target.replace("view", "reshape"), args, kwargs
    elif not isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        pass
    # A reshape is a view wherever a view is possible, and a layout here may differ from the GPU's.
    elif target in _RESTRIDING or (not kwargs and not changes_dtype and target in (*_RESHAPES, aten.view)):
        return kind, aten.reshape.default, args[:2], {}
    elif (name := target.__name__.split(".")[0]) in EQUIVALENTS:
        return kind, EQUIVALENTS[name], args, kwargs
    elif name in WIDENING and args[2:] == (True,):
        return kind, WIDENING[name], args, kwargs
    return kind, target, args, kwargs
