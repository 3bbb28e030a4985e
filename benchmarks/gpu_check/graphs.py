"""Pickles a Graph node by node. PyTorch's own way traces the code again, and drops each node's type."""

import functools
import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxkiln._graph import nodes as _nodes  # noqa: F401  It defines the operators of the fxkiln namespace.
from fxkiln._graph.graph import Graph

_KEPT_META = ("type", "draws", "fxkiln")


@dataclass(frozen=True)
class _Use:
    name: str


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _module(nodes: list[tuple[Any, ...]], attributes: dict[str, Any]) -> fx.GraphModule:
    graph = fx.Graph()
    made: dict[str, fx.Node] = {}
    for name, op, target, arguments, meta in nodes:
        args, kwargs = _mapped(arguments, lambda a: made[a.name] if isinstance(a, _Use) else a)
        made[name] = graph.create_node(op, target, args, kwargs, name)
        made[name].meta.update(meta)
    return fx.GraphModule(attributes, graph)


def _mapped(value: Any, function: Any) -> Any:
    return fx.node.map_aggregate(value, function)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _operator, (f"higher_order.{value.name()}",)
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _operator, (str(value),)
        if not isinstance(value, fx.GraphModule):
            return NotImplemented
        nodes, attributes = [], {}
        for node in value.graph.nodes:
            arguments = _mapped(
                (node.args, node.kwargs), lambda a: _Use(a.name) if isinstance(a, fx.Node) else a
            )
            meta = {key: node.meta[key] for key in _KEPT_META if key in node.meta}
            nodes.append((node.name, node.op, node.target, arguments, meta))
            if node.op in ("get_attr", "call_module"):
                attributes[node.target] = functools.reduce(getattr, node.target.split("."), value)
        return _module, (nodes, attributes)


def dumps(graph: Graph) -> bytes:
    data = io.BytesIO()
    _Pickler(data).dump(graph)
    return data.getvalue()


def loads(data: bytes) -> Graph:
    graph = pickle.loads(data)
    assert isinstance(graph, Graph)
    return graph


def moved_to(module: fx.GraphModule, device: str) -> fx.GraphModule:
    """A copy whose operations make their tensors on `device`."""
    data = io.BytesIO()
    _Pickler(data).dump(module)
    moved: fx.GraphModule = pickle.loads(data.getvalue())
    place = torch.device(device)
    for part in (part for part in moved.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            node.args, node.kwargs = _mapped(
                (node.args, node.kwargs), lambda a: place if isinstance(a, torch.device) else a
            )
            parameters = node.target._schema.arguments if hasattr(node.target, "_schema") else ()
            if any(parameter.name == "device" and parameter.kwarg_only for parameter in parameters):
                node.update_kwarg("device", place)
        part.recompile()
    return moved.to(place)
