"""A workload as a torch module over flat tensors, which is what every peer is given."""

import copy
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from ..._base.signature import Input
from ..._graph.graph import Graph
from ..._graph.trees import flatten
from ..._graph.widening import uses_half, widened
from ..._runtime.tensors import as_array, is_torch, to_torch
from ..._runtime.trees import arguments


@dataclass(frozen=True)
class Workload:
    """A graph, its flat non-constant `inputs`, and the `weights` that it does not hold.

    For a live model, peers run `model` itself; its `keyword_names` are passed by name.
    """

    graph: Graph
    inputs: Sequence[Any]
    weights: Mapping[str, Any] = field(default_factory=dict)
    model: Any = None
    keyword_names: tuple[str, ...] = ()

    @property
    def specs(self) -> list[Input]:
        return [spec for spec in self.graph.signature.inputs if spec.kind != "constant"]

    @property
    def uses_half(self) -> bool:
        return uses_half(self.graph.module)


def as_tensor(value: Any) -> Any:
    if is_torch(value) or not isinstance(value, np.ndarray):
        return value
    return to_torch(value if value.flags.writeable else value.copy())


def _in_single_precision(module: fx.GraphModule) -> fx.GraphModule:
    wide = copy.deepcopy(module).float()
    for part in wide.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.args, node.kwargs = widened((node.args, node.kwargs))
            part.recompile()
    return wide


class Subject(nn.Module):
    """Takes the used tensor inputs, with sizes fixed, and returns the tensor outputs.

    With `widen`, half precision is replaced by f32 throughout, ahead of any call.
    """

    def __init__(self, workload: Workload, *, widen: bool) -> None:
        super().__init__()
        convert = widened if widen else lambda value: value
        self.signature = workload.graph.signature
        specs = workload.specs
        self.values = [convert(as_tensor(value)) for value in workload.inputs]
        # An operation may take an input only for its shape.
        named = [bool(node.users) for node in workload.graph.original.graph.find_nodes(op="placeholder")]
        self.positions = [
            i for i, spec in enumerate(specs) if spec.type and (named[i] or spec.used or spec.mutated)
        ]
        self.mutated = [n for n, position in enumerate(self.positions) if specs[position].mutated]
        self.has_state = any(weight.mutated and weight.role != "seed" for weight in self.signature.weights)
        self.is_live = workload.model is not None
        self.keyword_names = workload.keyword_names
        self.weight_names = (
            [] if self.is_live else [f"weight_{n}" for n in range(len(self.signature.weights))]
        )

        self.body = workload.model if self.is_live else workload.graph.original
        if isinstance(self.body, torch.export.ExportedProgram):
            self.body = self.body.module()
        if widen and not self.is_live:
            self.body = _in_single_precision(self.body)
        elif isinstance(self.body, nn.Module) and (widen or self.has_state):
            self.body = copy.deepcopy(self.body).float() if widen else copy.deepcopy(self.body)

        known: Mapping[str, Any] = ChainMap(workload.weights, workload.graph.weights)  # type: ignore[arg-type]
        for name, weight in zip(self.weight_names, self.signature.weights, strict=False):
            key = next(key for key in (weight.name, *weight.aliases) if key in known)
            tensor = convert(as_tensor(as_array(known[key])))
            if weight.mutated:
                self.register_buffer(name, tensor.clone())
            else:
                self.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        self._initial_state = [(b, b.clone()) for b in self.buffers()] if self.has_state else []
        # Not `eval()`, which would change the mode of the user's model.
        self.training = False

    def fresh_inputs(self) -> list[Tensor]:
        tensors = [self.values[position].detach() for position in self.positions]
        return [tensor.clone() if n in self.mutated else tensor for n, tensor in enumerate(tensors)]

    def restore(self, inputs: Sequence[Tensor]) -> None:
        for n in self.mutated:
            inputs[n].copy_(self.values[self.positions[n]])
        for buffer, initial in self._initial_state:
            buffer.copy_(initial)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.positions, tensors, strict=True))
        unused = self.values if self.is_live else [None if is_torch(v) else v for v in self.values]
        values = [given.get(position, value) for position, value in enumerate(unused)]
        if self.is_live:
            named = dict(zip(self.signature.input_tree.keys, arguments(self.signature, values), strict=True))
            keywords = {name: named.pop(name) for name in self.keyword_names}
            outputs = flatten(self.body(*named.values(), **keywords))[0]
        else:
            outputs = self.body(*values, *(getattr(self, name) for name in self.weight_names))
        return tuple(output for output in outputs if isinstance(output, Tensor))


class Functional(nn.Module):
    """For peers that cannot update in place: returns the new values of mutated inputs after the outputs."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        if subject.has_state:
            raise NotImplementedError("it cannot keep state between calls")
        self.subject = subject
        self.training = False

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        copies = [t.clone() if n in self.subject.mutated else t for n, t in enumerate(tensors)]
        return (*self.subject(*copies), *(copies[n] for n in self.subject.mutated))
