"""Keeps `interpolate` from AOTAutograd, which in PyTorch 2.13 decomposes it to other pixels than eager's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode, redispatch_function

from ..._decompose.rules.interpolation import RESIZES


def resize_as_eager_does(module: fx.GraphModule) -> None:
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            calls = part.graph.find_nodes(op="call_function", target=F.interpolate)
            for node in calls:
                with part.graph.inserting_before(node):
                    own = part.graph.call_function(interpolate, node.args, node.kwargs)
                node.replace_all_uses_with(own, propagate_meta=True)
                part.graph.erase_node(node)
            if calls:
                part.recompile()


def interpolate(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # The rules follow the CPU's kernels, and those for bytes need fxkiln's own tracer.
    if input.device.type != "cpu" or not input.is_floating_point():
        return F.interpolate(input, *args, **kwargs)
    with _OwnResizes():
        return F.interpolate(input, *args, **kwargs)


class _OwnResizes(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.interpolate:
            return RESIZES.get(func, func)(*args, **(kwargs or {}))
        with self:
            return redispatch_function(func, types, args, kwargs)
