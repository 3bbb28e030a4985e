"""Runs an FX graph in eager PyTorch one node at a time, in its own dtypes or in wider ones."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.errors import CallError
from .eager import PrimitiveInterpreter, as_tensor, symbol_values
from .graph import Graph
from .specs import HALF, Origin
from .widening import widened

aten = torch.ops.aten


_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.convolution, aten.convolution_backward}
_WRITING_OPERATORS = {
    getattr(operator, name)
    for name in "setitem iadd isub imul itruediv ifloordiv imod ipow iand ior ixor".split()  # noqa: SIM905
}

Visit = Callable[[fx.Node, Any, Any], Any]


class Declared(TorchDispatchMode):
    """Products of half types are made in f32 and rounded once, as a GPU makes them.

    On a CPU without half-precision arithmetic, eager's own kernels for them are also far slower.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in _PRODUCTS or args[0].dtype not in HALF or func._schema.is_mutable:
            return func(*args, **(kwargs or {}))
        result = func(*widened(args), **(kwargs or {}))
        narrow = args[0].dtype
        return result if "dtype" in func._overloadname else map_tensors(lambda t: t.to(narrow), result)


def tensors_in(structure: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(structure) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], structure: Any) -> Any:
    return pytree.tree_map_only(Tensor, function, structure)


def shared_tensor(value: Any) -> Any:
    """Does not copy where it can avoid it: an input that nothing reads may be large and untouched."""
    if isinstance(value, np.ndarray) and value.dtype.kind != "V" and value.flags.writeable:
        return torch.from_numpy(value if value.flags.c_contiguous else value.copy())
    return value if isinstance(value, int | float) else as_tensor(value)


def placeholder_values(graph: Graph, inputs: Sequence[Any], weights: Mapping[str, Any]) -> list[Any]:
    """The flat inputs and then the weights, as tensors. `weights` go before the graph's own."""
    values = [shared_tensor(value) for value in inputs]
    for weight in graph.signature.weights:
        names = (weight.name, *weight.aliases)
        holder, name = next((h, n) for h in (weights, graph.weights) for n in names if n in h)
        values.append(shared_tensor(holder[name]))
    return values


def results_of(graph: Graph) -> list[fx.Node]:
    results: Any = graph.module.graph.output_node().args[0]
    return list(results)


def mutated_flags(graph: Graph) -> list[bool]:
    """For each placeholder, whether the graph writes to it."""
    inputs = [spec.mutated for spec in graph.signature.inputs if spec.kind != "constant"]
    return inputs + [weight.mutated for weight in graph.signature.weights]


def fresh(graph: Graph, values: Sequence[Any]) -> list[Any]:
    return [v.clone() if flag else v for v, flag in zip(values, mutated_flags(graph), strict=True)]


def origin(node: fx.Node) -> Origin:
    found: Origin = node.meta["fxkiln"]
    return found


def short_name(node: fx.Node) -> str:
    """ "add_" for aten.add_.Tensor and for the method."""
    target: Any = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def operation_name(node: fx.Node) -> str:
    return str(node.target) if hasattr(node.target, "overloadpacket") else short_name(node)


def source_operations(graph: Graph) -> dict[str, fx.Node]:
    """By name, the call that each node of the source stands for, rather than a cast added around it."""
    found: dict[str, fx.Node] = {}
    for node in graph.original.graph.nodes:
        if is_call(node) and (origin(node).node not in found or short_name(node) != "getitem"):
            found[origin(node).node] = node
    return found


def is_call(node: fx.Node) -> bool:
    return node.op in ("call_function", "call_method")


def writes_in_place(node: fx.Node) -> bool:
    name = short_name(node)
    if node.target in _WRITING_OPERATORS or name == "__setitem__" or node.kwargs.get("inplace"):
        return True
    return name.endswith("_") and not name.endswith("__") and not hasattr(operator, name)


def call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    return (
        getattr(args[0], target)(*args[1:], **kwargs) if node.op == "call_method" else target(*args, **kwargs)
    )


def primitive_caller(graph: Graph, values: Sequence[Any]) -> Visit:
    """What runs a node of `graph.module`, given the values of its placeholders."""
    inputs = values[: len(values) - len(graph.signature.weights)]
    interpreter = PrimitiveInterpreter(graph.module, symbol_values(graph.signature, inputs))
    return lambda node, args, kwargs: interpreter.call_function(node.target, args, kwargs)


def bound(module: fx.GraphModule, values: Sequence[Any]) -> dict[fx.Node, Any]:
    """The value of each placeholder and constant."""
    known = dict(zip(module.graph.find_nodes(op="placeholder"), values, strict=True))
    return known | {n: getattr(module, n.target) for n in module.graph.find_nodes(op="get_attr")}


def walk(
    nodes: Iterable[fx.Node], known: Mapping[fx.Node, Any], visit: Visit
) -> Iterator[tuple[fx.Node, Any]]:
    """Yields what `visit` makes of each call that is not `known`, and holds no value past its last use."""
    calls = [node for node in nodes if (is_call(node) or node.op == "output") and node not in known]
    last_user = {operand: node for node in calls for operand in node.all_input_nodes}
    values = dict(known)
    for node in calls:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        try:
            with torch.no_grad():
                value = args[0] if node.op == "output" else visit(node, args, kwargs)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise CallError(f"eager PyTorch refuses these inputs at {origin(node)}: {reason}") from error
        if node in last_user:
            values[node] = value
        for operand in node.all_input_nodes:
            if last_user[operand] is node:
                del values[operand]
        yield node, value


def in_mode(mode: TorchDispatchMode, run: Visit = call) -> Visit:
    def visit(node: fx.Node, args: Any, kwargs: Any) -> Any:
        with mode:
            return run(node, args, kwargs)

    return visit


def ancestors(nodes: Iterable[fx.Node], stop: Any = ()) -> set[fx.Node]:
    """`nodes` and all that they depend on, not looking behind those in `stop`."""
    found: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in stop else node.all_input_nodes
    return found
