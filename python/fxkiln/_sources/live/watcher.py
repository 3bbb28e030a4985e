"""What happens to each call of the model's code while it is traced."""

import linecache
import sys
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ..._base.errors import CaptureError
from ..._decompose import custom
from ..._decompose.dispatch import with_defaults
from .failures import LIBRARIES
from .recurrences import SUBSTITUTES
from .stand_ins import STAND_INS

_DATA: Any = Tensor.data


class Watcher(TorchFunctionMode):
    """Gives each operation the line that called it, and refuses `backward()`.

    In PyTorch 2.13, export's own locations name only functions called `forward`, and cost a whole traceback
    for each node.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            raise CaptureError(
                "the model calls backward(), and a captured graph keeps neither gradients nor an optimiser's "
                "updates\n  try: fxkiln.compile_step(model, loss_fn, optimizer, batch)"
            )
        if torch.compiler.is_dynamo_compiling():  # As it is for the branches of a `cond`.
            return func(*args, **(kwargs or {}))
        # PyTorch 2.13's export sees neither reads of .data nor assignments to it.
        if func == _DATA.__get__:
            func, args = Tensor.detach, args[:1]
        elif func == _DATA.__set__:
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise CaptureError("the model assigns a tensor of another shape or dtype to .data")
            func = Tensor.copy_
        if body := _body_without_fake_kernel(func):
            with self:
                return body(*args, **(kwargs or {}))
        func = STAND_INS.get(func) or SUBSTITUTES.get(func, func)
        with fx.traceback.preserve_node_meta():
            fx.traceback.set_stack_trace([_calling_line()])
            return func(*args, **(kwargs or {}))


def _body_without_fake_kernel(func: Any) -> Any:
    """Export cannot record a custom operation whose results it cannot tell, but may trace through it."""
    op: Any = getattr(func, "default", None) if isinstance(func, torch._ops.OpOverloadPacket) else func
    if not custom.is_custom(op) or len(op.overloadpacket.overloads()) > 1 or custom.can_infer_results(op):
        return None
    if op not in custom.REGISTERED:
        return custom.python_body(op)

    def decomposed(*args: Any, **kwargs: Any) -> Any:
        positional, named = with_defaults(op, args, kwargs)
        return custom.REGISTERED[op](*positional, **named)

    return decomposed


def _calling_line() -> str:
    """The innermost frame of the model's own code, as a traceback prints it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith((*LIBRARIES, "<eval_with_key")):
        if frame.f_code.co_name == "run_traced":
            break  # The model is one of PyTorch's own.
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f'File "{file}", line {line}, in {frame.f_code.co_name}\n{linecache.getline(file, line)}'
