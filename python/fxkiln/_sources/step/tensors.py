"""The real tensors that a step reads: their names, and where to find each of them again."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..._base.errors import CaptureError
from ..._graph.specs import DTYPE_NAMES


@dataclass(eq=False)
class Held:
    """A tensor that becomes state. `places` are the dictionaries and keys under which modules hold it."""

    name: str
    tensor: Tensor
    places: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    # Whether it is a parameter or a buffer, as opposed to a tensor that the code merely refers to.
    registered: bool = True


class Inventory:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.modules = list(model.modules())
        self._by_id: dict[int, Held] = {}
        self.keys: dict[str, str] = {}
        for path, module in model.named_modules(remove_duplicate=False):
            for place in (module._parameters, module._buffers):
                for key, tensor in place.items():
                    if tensor is not None and self.can_hold(tensor):
                        name = f"{path}.{key}".removeprefix(".")
                        held = self._add(name, tensor, registered=True)
                        held.places.append((place, key))
                        if key not in module._non_persistent_buffers_set:
                            self.keys[name] = held.name
        for number, group in enumerate(optimizer.param_groups):
            for position, parameter in enumerate(group["params"]):
                if not self.can_hold(parameter):
                    raise CaptureError(f"a parameter of {parameter.dtype} cannot be trained")
                self._add(f"fxkiln:parameter:{number}.{position}", parameter, registered=True)

    @staticmethod
    def can_hold(tensor: Tensor) -> bool:
        return tensor.dtype in DTYPE_NAMES

    @property
    def held(self) -> list[Held]:
        return list(self._by_id.values())

    def of(self, tensor: Tensor) -> Held:
        """Tensors that the model does not register are named in the order in which they are met."""
        name = f"fxkiln:tensor:{len(self._by_id)}"
        return self._add(name, tensor, registered=isinstance(tensor, nn.Parameter))

    def _add(self, name: str, tensor: Tensor, registered: bool) -> Held:
        if id(tensor) not in self._by_id:
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise CaptureError(f"{name} has no values yet: initialise the model before compile_step")
            if tensor.layout != torch.strided or tensor.is_nested:
                raise CaptureError(f"{name} is sparse or nested; only dense tensors are supported")
            self._by_id[id(tensor)] = Held(name, tensor, registered=registered)
        return self._by_id[id(tensor)]

    @contextlib.contextmanager
    def tensors_restored(self) -> Iterator[None]:
        """Puts back every parameter, buffer and tensor attribute, whatever a trace assigns."""
        registered = [(place, dict(place)) for m in self.modules for place in (m._parameters, m._buffers)]
        plain = [(module.__dict__, tensor_attributes(module)) for module in self.modules]
        try:
            yield
        finally:
            for place, _ in registered:
                place.clear()
            for place, contents in (*registered, *plain):
                place.update(contents)

    def check_unshared(self, written: set[str]) -> None:
        """Each tensor gets memory of its own, so a write to one would not show in another."""
        spans = sorted((*_span(held.tensor), held.name) for held in self.held if held.tensor.numel())
        for index, (_, end, name) in enumerate(spans):
            for start, _, other in spans[index + 1 :]:
                if start >= end:
                    break
                if name in written or other in written:
                    raise CaptureError(
                        f"{name} and {other} are different tensors that share memory, and the step writes "
                        "to it\n  try: tie weights by assigning the same Parameter to both"
                    )


def tensor_attributes(module: nn.Module) -> dict[str, Any]:
    return {key: value for key, value in module.__dict__.items() if isinstance(value, Tensor)}


def _span(tensor: Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
