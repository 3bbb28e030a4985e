"""The `torch.compile` back end. AOTAutograd splits each graph into functional forward and backward ones."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition

from ..._base.errors import UnsupportedOpError, UsageError
from ..._stages import place, refuse_precision_in_training
from .partition import partition
from .region import Settings
from .resizing import resize_as_eager_does


class FallbackWarning(UserWarning):
    """Part of a graph runs in eager PyTorch."""


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """`mode` chooses among Inductor's trade-offs, and has no effect here."""
    resize_as_eager_does(module)
    return aot_autograd(
        inference_compiler=functools.partial(_Deferred, options or {}, True),
        fw_compiler=functools.partial(_Deferred, options or {}, False),
        bw_compiler=functools.partial(_Deferred, options or {}, False),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, example_inputs)


class _Deferred:
    """Compiles at the first call: PyTorch 2.13's Dynamo would wrap an earlier error in one of its own."""

    def __init__(self, options: Mapping[str, Any], inference: bool, module: fx.GraphModule, _: Any) -> None:
        self._boxed_call = True
        self._options = dict(options)
        self._inference = inference
        self._module = module
        self._lock = threading.Lock()
        self._run: Callable[[list[Any]], Any] | None = None

    def __call__(self, arguments: list[Any]) -> Any:
        if self._run is None:
            with self._lock, torch._C._DisableAutocast():
                self._run = self._run or self._compile(arguments)
        return self._run(arguments)

    def _compile(self, arguments: Sequence[Any]) -> Callable[[list[Any]], Any]:
        own = {field.name for field in dataclasses.fields(Settings)} - {"tensor_device", "passes"}
        passes = {name: value for name, value in self._options.items() if name not in own}
        if not self._inference:
            refuse_precision_in_training(passes)
        gpus = [
            argument.device for argument in arguments if isinstance(argument, Tensor) and argument.is_cuda
        ]
        home = gpus[0] if gpus else torch.device("cpu")
        given = {name: value for name, value in self._options.items() if name in own}
        given["target"], given["device"] = place(
            given.get("target", home.type), given.get("device"), arguments
        )
        # Only a frozen weight can be narrowed.
        if passes.get("precision") is not None and not given.setdefault("freeze", True):
            raise UsageError('precision narrows the weights, so it cannot go with "freeze": False')
        settings = Settings(**given, tensor_device=home, passes=passes)
        if gpus and not settings.target.startswith("cuda"):
            raise UsageError(f"the tensors are on a CUDA device, but the target is {settings.target}")

        placeholders = self._module.graph.find_nodes(op="placeholder")
        freezes = settings.freeze and self._inference
        frozen = {
            n for n, value in zip(placeholders, arguments, strict=True) if freezes and _is_weight(value)
        }
        module, eager = partition(self._module, settings, frozen)
        if eager and not settings.fallback:
            raise UnsupportedOpError(eager)
        if eager:
            listed = dict.fromkeys(f"\n  {op.name}: {op.reason or 'it has no lowering'}" for op in eager)
            warnings.warn(
                f"fxkiln runs these operations in eager PyTorch:{''.join(listed)}\n"
                'options={"fallback": False} makes this an error',
                FallbackWarning,
                stacklevel=2,
            )
        return module.forward


def _is_weight(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
