"""What happens to each call of the user's code while a step is traced."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._base.errors import CaptureError
from ..._graph.specs import Origin
from ..live.failures import LIBRARIES
from .substitutes import SUBSTITUTES

aten = torch.ops.aten

# PyTorch's own functions whose inner calls matter too.
_OPENED = (functional.interpolate, functional.multi_head_attention_forward, torch.autograd.grad)
_BACKWARD = (Tensor.backward, torch.autograd.backward)


class Origins:
    """Marks each node with the line of the user's code that made it, or whose gradient it is part of."""

    def __init__(self, graph: fx.Graph, label: str) -> None:
        self._graph = graph
        self._place = (label, 0, "")

    def move_to(self, place: tuple[str, int, str]) -> None:
        self.mark()
        self._place = place

    def mark(self) -> None:
        for node in reversed(self._graph.nodes):
            if "fxkiln" in node.meta:
                break
            node.meta["fxkiln"] = Origin(node.name, *self._place)

    def caller(self) -> tuple[str, int, str]:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
            frame = frame.f_back
        # The backward pass, and make_fx's own wrapper, have no frame of the user's.
        if frame is None or (frame.f_code.co_filename == "<string>" and frame.f_code.co_name == "<lambda>"):
            return self._place
        return frame.f_code.co_filename, frame.f_lineno, f"in {frame.f_code.co_name}"


class Calls(TorchFunctionMode):
    """Replaces real tensors by their stand-ins, and some functions by their substitutes."""

    def __init__(self, stand_in: Callable[[Tensor], Tensor], origins: Origins) -> None:
        super().__init__()
        self._stand_in = stand_in
        self._origins = origins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As it is for the body of a branch or a loop.
            return func(*args, **kwargs)
        if not all(isinstance(arg, FakeTensor | int | float | None) for arg in (*args, *kwargs.values())):
            args, kwargs = pytree.tree_map(self._operand, (args, kwargs))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        if func is Tensor.cuda:
            return args[0]
        if torch.is_autocast_enabled("cuda"):
            raise CaptureError("CUDA autocast is not traced; pass autocast= to compile_step instead")
        if func in _BACKWARD:
            raise CaptureError("the loss function calls backward(): return the loss, and the step does that")
        if name == "__set__" and func.__self__ is Tensor.data:
            return assign(*args)
        if func in _OPENED:
            with self:
                return redispatch_function(func, types, args, kwargs)
        file, line, function = self._origins.caller()
        self._origins.move_to((file, line, function))
        result = SUBSTITUTES[func](*args, **kwargs) if func in SUBSTITUTES else None
        result = func(*args, **kwargs) if result is None or result is NotImplemented else result
        if isinstance(result, Tensor) and result.grad_fn is not None:
            result.grad_fn.register_prehook(
                lambda _: self._origins.move_to((file, line, f"gradient {function}"))
            )
        return result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._stand_in(value)
        names_cuda = isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda"
        return torch.device("cpu") if names_cuda else value


def assign(target: Tensor, value: Tensor) -> None:
    """Gives state its next value, as `module.buffer = value` and `tensor.data = value` do."""
    if target.dtype != value.dtype or target.shape != value.shape:
        raise CaptureError(
            f"the model replaces a tensor of {target.dtype} {list(target.shape)} by one of {value.dtype} "
            f"{list(value.shape)}; state must keep its type"
        )
    target.data.copy_(value.detach())


def draws(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in func.name()


class _Observer(TorchDispatchMode):
    """Under any other mode Dynamo skips the body of a branch or a loop, whose gradients are then lost."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class RepeatedDraws(_Observer):
    """Gives a random operation its earlier result when it runs again from the same state of the generator.

    That is how activation checkpointing gets the forward pass's dropout masks back.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not draws(func):
            return func(*args, **kwargs)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            draw = (func, int(torch.randint(1 << 62, ())))
        if draw not in self._results:
            result = func(*args, **kwargs)
            self._results[draw] = result[1] if func is aten.native_dropout.default else result.clone()
            return result
        earlier = self._results[draw]
        if torch._C._current_autograd_node() is None:
            raise CaptureError(
                "the model sets the random seed as it runs; pass seed= to compile_step instead"
            )
        if func is aten.native_dropout.default:
            return args[0] * earlier * (1 / (1 - args[1]) if args[1] < 1 else 0), earlier.clone()
        return args[0].copy_(earlier) if func._schema.is_mutable else earlier.clone()


class Writes(_Observer):
    """Notes which memory is written. Version counters miss writes through `.data`."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: list[Any] = []

    def include(self, tensor: Tensor) -> bool:
        return any(tensor.untyped_storage() is storage for storage in self._storages)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for position, parameter in enumerate(func._schema.arguments if hasattr(func, "_schema") else ()):
            declared = parameter.alias_info is not None and parameter.alias_info.is_write
            # Batch norm's schemas do not say that it updates its statistics.
            if declared or parameter.name in ("running_mean", "running_var"):
                value = args[position] if position < len(args) else kwargs.get(parameter.name)
                self._storages += [x.untyped_storage() for x in pytree.tree_leaves(value) if x is not None]
        return func(*args, **kwargs)
