"""Works out from its uses what values each input and weight of a graph can sensibly take.

Indices stay in range, divisors and the operands of roots are positive, and the matrices of a
contraction are scaled by its length, so that a deep model stays finite.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._base import dtypes
from .._base.primitives import VIEWS
from .._base.signature import TensorType
from .._base.sizes import evaluate
from .._runtime.program import Sample
from .._runtime.sampling import example_symbols

if TYPE_CHECKING:
    from .graph import Graph

_COPIES = {name.split(".")[1] for name in VIEWS} | {"convert_element_type"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
_ALONG_AN_AXIS = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce"}
_NEED_POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "reciprocal"}
_DIVISIONS = {"div", "remainder", "fmod"}
_SPREAD = 0.1
# Which argument of an operation holds values that can make it fail.
_CHECKED = {"embedding": 1, "index": 1, "index_put": 1, "_assert_async": 0} | dict.fromkeys(_ALONG_AN_AXIS, 2)
_ONES, _ZEROS = Sample("uniform", 1, 2), Sample("index", 0, 1)
# Ever narrower ways to make up integers and floats. None leaves them as they were.
_NARROWINGS = (
    (Sample("mask"), None),
    (_ONES, None),
    (_ZEROS, None),
    (None, Sample("uniform", 0.0, 1.0)),
    (Sample("mask"), Sample("uniform", 0.0, 1.0)),
)


@dataclass
class _Demand:
    below: float = math.inf
    positive: bool = False
    contracted: int = 0
    scales: bool = False

    def add(self, other: "_Demand") -> None:
        self.below = min(self.below, other.below)
        self.positive |= other.positive
        self.contracted = max(self.contracted, other.contracted)
        self.scales |= other.scales


def samples(graph: "Graph") -> tuple[Sample, ...]:
    """One for each placeholder: the non-constant inputs, then the weights."""
    symbols = example_symbols(graph.signature)
    demands: dict[Any, _Demand] = defaultdict(_Demand)
    nodes = list(graph.module.graph.nodes)
    for node in reversed(nodes):
        if node.op == "call_function":
            for operand, demand in _demands_of(node, demands[node], symbols):
                if hasattr(operand, "meta"):
                    demands[operand].add(demand)
    return tuple(_sample(node.meta.get("type"), demands[node]) for node in nodes if node.op == "placeholder")


def narrowing_samples(graph: "Graph") -> list[tuple[Sample, ...]]:
    """`samples`, then what to try if they fail: an index can be computed in ways that no rule follows."""
    widest, checked = samples(graph), _checked(graph)
    nodes = graph.module.graph.find_nodes(op="placeholder")

    def narrowed(node: Any, sample: Sample, integers: Sample | None, floats: Sample | None) -> Sample:
        if node not in checked or not isinstance(kind := node.meta.get("type"), TensorType):
            return sample
        return (floats if kind.dtype in dtypes.FLOATS else integers) or sample

    others = (tuple(narrowed(*pair, *way) for pair in zip(nodes, widest, strict=True)) for way in _NARROWINGS)
    return list(dict.fromkeys([widest, *others]))


def checked_names(graph: "Graph") -> list[str]:
    """The inputs and weights whose values can make a call fail."""
    signature, checked = graph.signature, _checked(graph)
    specs: list[Any] = [*(spec for spec in signature.inputs if spec.kind != "constant"), *signature.weights]
    nodes = graph.module.graph.find_nodes(op="placeholder")
    return [spec.name for spec, node in zip(specs, nodes, strict=True) if node in checked]


def _checked(graph: "Graph") -> set[Any]:
    """The nodes that an index, an integer divisor or an assertion depends on."""
    found: set[Any] = set()
    for node in reversed(graph.module.graph.nodes):
        op, position = _name(node), _CHECKED.get(_name(node))
        if node.op == "call_function" and op in _DIVISIONS and node.meta["type"].dtype not in dtypes.FLOATS:
            position = 1
        if node in found:
            found.update(node.all_input_nodes)
        elif node.op == "call_function" and position is not None:
            operands = node.args[position]
            found.update(operands if isinstance(operands, list | tuple) else [operands])
    return found


def _name(node: Any) -> str:
    return [*str(node.target).split("."), ""][1]


def _shape(node: Any, symbols: dict[str, int]) -> list[int]:
    return [int(evaluate(size, symbols)) for size in node.meta["type"].shape]


def _demands_of(node: Any, own: _Demand, symbols: dict[str, int]) -> list[tuple[Any, _Demand]]:
    op, args = _name(node), node.args
    if op in _COPIES:
        return [(operand, own) for operand in node.all_input_nodes]
    found: list[tuple[Any, _Demand]] = [(args[0], own)] if op in _LOOKUPS else []
    if op == "embedding":
        found.append((args[1], _Demand(below=_shape(args[0], symbols)[0])))
    elif op in ("index", "index_put"):
        sizes = _shape(args[0], symbols)
        found += [(index, _Demand(below=size)) for index, size in zip(args[1], sizes, strict=False)]
    elif op in _ALONG_AN_AXIS:
        found.append((args[2], _Demand(below=(_shape(args[0], symbols) or [1])[args[1]])))
    elif op in ("mm", "bmm", "addmm", "baddbmm"):
        right = args[2 if "add" in op else 1]
        found.append((right, _Demand(contracted=_shape(right, symbols)[-2])))
    elif op == "convolution":
        found.append((args[1], _Demand(contracted=math.prod(_shape(args[1], symbols)[1:]))))
    elif op == "native_layer_norm":
        found.append((args[2], _Demand(scales=True)))
    elif op in _NEED_POSITIVE or (op == "pow" and not _is_whole(args[1])):
        found.append((args[0], _Demand(positive=True)))
    elif op in _DIVISIONS:
        found += [(args[0], _Demand(positive=own.positive)), (args[1], _Demand(positive=True))]
    elif op in ("cumsum", "sum") and math.isfinite(own.below):
        # What is counted to give an index is usually a mask, so it may at least be 1.
        terms = _shape(args[0], symbols)
        axes = [args[1]] if op == "cumsum" else args[1] or range(len(terms))
        count = math.prod(terms[axis] for axis in axes if terms)
        found.append((args[0], _Demand(below=max((own.below - 1) // max(count, 1) + 1, 2))))
    elif op == "where":
        found += [(branch, own) for branch in args[1:]]
    elif op in ("add", "sub", "mul"):
        for operand, other in (args[:2], args[1::-1]):
            below = _operand_bound(op, own.below, other, symbols)
            found.append((operand, _Demand(below, own.positive, scales=op == "mul")))
    return found


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | float) and float(value).is_integer()


def _operand_bound(op: str, below: float, other: Any, symbols: dict[str, int]) -> float:
    """How small an operand keeps the index `operand op other` below a bound."""
    if op == "sub" or math.isinf(below):
        return below
    if isinstance(other, int):
        # Adding the whole size is how a negative index is wrapped around.
        return (
            below - other
            if op == "add" and 0 < other < below
            else below // max(other, 1)
            if op == "mul"
            else below
        )
    if op == "add" and isinstance(getattr(other, "meta", {}).get("type"), TensorType):
        # The other operand is usually a run of positions, or else an index that gets the same bound.
        return min(below // 2, below - max(_shape(other, symbols), default=1) + 1)
    return below // 2 if op == "add" else math.isqrt(int(max(below, 0)))


def _sample(tensor_type: Any, demand: _Demand) -> Sample:
    if not isinstance(tensor_type, TensorType):
        return Sample()
    if tensor_type.dtype not in dtypes.FLOATS:
        if math.isfinite(demand.below):
            return Sample("index", 0, max(int(demand.below), 1))
        return Sample("uniform", 1, 4) if demand.positive else Sample("mask")
    long_axes = sum(size != 1 for size in tensor_type.shape)
    if tensor_type == TensorType("f64", ()):
        # How Dynamo passes a module's floats, of which some are probabilities.
        return Sample("uniform", 0.05, 0.5)
    if demand.positive or long_axes == 0:
        return Sample("uniform", 0.5, 1.5)
    if demand.contracted:
        return Sample("normal", 0.0, demand.contracted**-0.5)
    if len(tensor_type.shape) == 1:
        return Sample("normal", 1.0 if demand.scales else 0.0, _SPREAD)
    return Sample()
