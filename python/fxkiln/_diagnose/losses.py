"""Finds what each narrowed layer loses, by running eager with only that layer's operands rounded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional as F

from .._base.dtypes import FLOATS
from .._base.encodings import BINARY_SCALES, GROUP, LEAST_MAGNITUDE
from .._base.progress import announce
from .._base.report import Layer, Report
from .._graph import stepping
from .._graph.graph import Graph
from .._graph.widening import Widened, can_widen
from .._runtime import quantiser
from .compare import loss

aten = torch.ops.aten

_Rounding = Callable[[Tensor], Tensor]
_MATRIX_PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}  # Where the operands start.
_LAYERS = {*_MATRIX_PRODUCTS, aten.convolution, aten.embedding}


def loss_by_layer(graph: Graph, values: Sequence[Any], report: Report) -> list[tuple[Layer, float]]:
    """The largest loss first. `values` has one for each placeholder.

    Layers inside a branch or a loop are left out, as are those that the graph itself quantises.
    """
    nodes, known = list(graph.module.graph.nodes), stepping.bound(graph.module, values)
    inputs = graph.module.graph.find_nodes(op="placeholder")[: len(values) - len(graph.signature.weights)]
    mode = Widened() if can_widen(graph.module) else stepping.Declared()
    run = stepping.in_mode(mode, stepping.primitive_caller(graph, values))
    is_binary = any(BINARY_SCALES in each.applied for each in report.passes)
    in_8_bits = _by_powers_of_two if is_binary else _by_largest

    def results(layer: Layer | None) -> Any:
        def visit(node: fx.Node, args: Any, kwargs: Any) -> Any:
            if layer is not None and _source_of(node) == layer.node:
                is_left = stepping.ancestors(node.all_input_nodes[-2:-1]).isdisjoint(inputs)
                args = _rounded_operands(node, list(args), layer.precision, is_left, in_8_bits)
            return run(node, args, kwargs)

        return next(value for node, value in stepping.walk(nodes, known, visit) if node.op == "output")

    floats = {weight.name for weight in graph.signature.weights if weight.type.dtype in FLOATS}
    sources = set(map(_source_of, nodes))
    chosen = {each.node: each for each in report.narrowed if each.weight in floats and each.node in sources}
    want, found = results(None), []
    for layer in chosen.values():
        announce("find the loss of", layer.node)
        found.append((layer, loss(zip(results(layer), want, strict=True))))
    return sorted(found, key=lambda pair: -pair[1])


def _source_of(node: fx.Node) -> str | None:
    return stepping.origin(node).node if getattr(node.target, "overloadpacket", None) in _LAYERS else None


def _rounded_operands(
    node: fx.Node, args: list[Any], precision: str, is_left: bool, in_8_bits: _Rounding
) -> list[Any]:
    """`is_left` says whether the weight of a matrix product is its left operand."""

    def activations(x: Tensor) -> Tensor:
        return x.bfloat16().to(x.dtype) if precision == "bf16" else _in_groups(x, in_8_bits)

    op = node.target.overloadpacket  # type: ignore[union-attr]
    if op is aten.embedding:
        args[0] = _weights(args[0], precision, 1)
    elif op is aten.convolution:
        by_group = args[0].movedim(1, -1).unflatten(-1, (args[-1], -1))
        args[0] = activations(by_group).flatten(-2).movedim(-1, 1)
        args[1] = _weights(args[1].movedim(1, -1), precision, 1).movedim(-1, 1)
    else:
        first = _MATRIX_PRODUCTS[op]
        left, right = args[first], args[first + 1].mT
        x, weight = (right, left) if is_left else (left, right)
        x, weight = activations(x), _weights(weight, precision, weight.dim() - 1)
        args[first : first + 2] = (weight, x.mT) if is_left else (x, weight.mT)
    return args


def _in_groups(values: Tensor, function: _Rounding) -> Tensor:
    depth = values.shape[-1]
    groups = F.pad(values.float(), (0, -depth % GROUP)).reshape(-1, GROUP)
    return function(groups).reshape(*values.shape[:-1], depth + -depth % GROUP)[..., :depth].to(values.dtype)


def _in_8_bits(rows: Tensor) -> Tensor:
    whole, scales = map(torch.from_numpy, quantiser.to_8_bits(rows.float().numpy()))
    return (whole * scales[:, None]).to(rows.dtype)


def _in_4_bits(groups: Tensor) -> Tensor:
    whole, scales = quantiser.to_4_bits(groups.numpy())
    return torch.from_numpy(whole * scales.astype("f4")[:, None])


def _by_largest(groups: Tensor) -> Tensor:
    steps = groups.abs().amax(1, keepdim=True).clamp(min=LEAST_MAGNITUDE) / 127
    return (groups / steps).round() * steps


def _by_powers_of_two(groups: Tensor) -> Tensor:
    halves = groups.reshape(-1, GROUP // 2)
    tops = halves.abs().amax(1, keepdim=True).clamp(min=LEAST_MAGNITUDE)
    steps = 2.0 ** (tops / 127.5).frexp().exponent
    return (halves / steps).round() * steps


def _weights(weight: Tensor, precision: str, first_summed: int) -> Tensor:
    if precision == "int8":
        return _in_8_bits(weight.flatten(first_summed).flatten(0, -2)).reshape(weight.shape)
    return weight.bfloat16().to(weight.dtype) if precision == "bf16" else _in_groups(weight, _in_4_bits)
