"""Splits a graph from AOTAutograd into compiled regions and the operations that eager must run.

Views and sizes belong to neither side: each side recomputes those that it uses. So only whole tensors
cross, and a result that is a view of an input or of another result stays one, as autograd expects.
"""

import functools
import itertools
import operator
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.graph import _BoxedCodeGen
from torch.utils import _pytree as pytree

from ..._base.errors import UnsupportedOp
from ..._decompose.aliasing import is_view
from ..._graph.exclusive import tracing_alone
from ..._graph.specs import COMPLEX_PARTS, DTYPES, dtype_name
from ..._sources.live.exported import origin_of
from .region import LABEL, Region, Rejected, Settings, is_size

aten = torch.ops.aten

# These read strides or flags that only eager's own tensors have. They compute nothing.
_EAGER_VIEWS = (aten.as_strided.default, aten._neg_view.default)


@tracing_alone()
def partition(
    module: fx.GraphModule, settings: Settings, frozen: Collection[fx.Node]
) -> tuple[fx.GraphModule, list[UnsupportedOp]]:
    """A module that does what `module` does, given a list of arguments, and what it leaves to eager."""
    nodes = [node for node in module.graph.nodes if node.op == "call_function"]
    reasons = {
        node: reason for node in nodes if (reason := _obstacle(node, settings.tensor_device)) is not None
    }
    split = _Split(module, settings, frozen)
    regions: dict[tuple[fx.Node, ...], Region] = {}
    while True:
        split.assign(reasons.keys())
        try:
            for run in split.runs():
                if run not in regions or not split.fits(regions[run], run):
                    regions[run] = split.region(run)
            break
        except Rejected as rejection:
            reasons |= rejection.reasons
            # The trace stops at some refusals. Trying their like alone saves a trace of the whole for each.
            targets = {node.target for node in rejection.reasons}
            for node in nodes:
                if node.target in targets and node not in reasons and node not in split.recomputed:
                    try:
                        split.region((node,))
                    except Rejected as another:
                        reasons |= another.reasons
    listed = [
        UnsupportedOp(str(node.target), str(origin_of(node, LABEL)), reasons[node])
        for node in nodes
        if node in reasons and _computes(node)
    ]
    return split.assemble([(run, regions[run]) for run in split.runs()]), listed


def _values(node: fx.Node) -> list[Any]:
    return pytree.tree_leaves([other.meta.get("val") for other in (node, *node.all_input_nodes)])


def _computes(node: fx.Node) -> bool:
    is_free = node.target is operator.getitem or _is_view(node)
    return not is_free and any(isinstance(value, Tensor) for value in _values(node))


def _is_view(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and is_view(node.target)


def _obstacle(node: fx.Node, device: torch.device) -> str | None:
    """Why `node` cannot be in a region, if that shows without a trace."""
    tensors = [value for value in _values(node) if isinstance(value, Tensor)]
    if node.target in _EAGER_VIEWS:
        return ""
    if any(tensor.layout != torch.strided for tensor in tensors):
        return "it uses a sparse tensor"
    if unknown := {dtype_name(tensor.dtype) for tensor in tensors} - DTYPES.keys() - COMPLEX_PARTS.keys():
        return f"{unknown.pop()} is not supported"
    symbolic = (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)
    if any(free_unbacked_symbols(value) for value in _values(node) if isinstance(value, symbolic)):
        return "a size or scalar depends on tensor values"
    results = [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, Tensor)]
    if any(tensor.device != device for tensor in [*results, *(t for t in tensors if t.dim())]):
        return f"it uses a tensor that is not on {device}"
    return None


class _Split:
    def __init__(self, module: fx.GraphModule, settings: Settings, frozen: Collection[fx.Node]) -> None:
        self._module = module
        self._make_region = functools.partial(Region, module, settings, frozen)
        self.recomputed: set[fx.Node] = set()
        self._eager: set[fx.Node] = set()

    def assign(self, refused: Collection[fx.Node]) -> None:
        self.recomputed, self._eager = set(), set()
        for node in self._module.graph.nodes:
            whole = node.args[0] if node.target is operator.getitem else None
            if node in refused or whole in self._eager:
                self._eager.add(node)
            elif (
                whole in self.recomputed
                or node.op == "get_attr"
                or _is_view(node)
                or (node.op == "call_function" and is_size(node))
            ):
                self.recomputed.add(node)
            elif node.op == "call_function" and not any(isinstance(v, Tensor) for v in _values(node)):
                self._eager.add(node)

    def runs(self) -> Iterator[tuple[fx.Node, ...]]:
        """The longest runs of consecutive nodes that can be compiled."""
        nodes = [n for n in self._module.graph.nodes if n.op == "call_function" and n not in self.recomputed]
        for is_eager, run in itertools.groupby(nodes, self._eager.__contains__):
            if not is_eager:
                yield tuple(run)

    def _results(self, run: Sequence[fx.Node]) -> list[fx.Node]:
        """The tensors of `run` that something outside it needs, itself or through views."""
        inside = set(run)
        needed: set[fx.Node] = set()
        for node in reversed(self._module.graph.nodes):
            if node in needed or (node not in inside and node not in self.recomputed):
                needed.update(() if node in inside else node.all_input_nodes)
        return [node for node in run if node in needed]

    def region(self, run: Sequence[fx.Node]) -> Region:
        parts = [user for node in run for user in node.users if user.target is operator.getitem]
        run = list(dict.fromkeys([*run, *parts]))
        return self._make_region(run, self.recomputed, self._results(run))

    def fits(self, region: Region, run: Sequence[fx.Node]) -> bool:
        return region.results == self._results(run) and region.copied <= self.recomputed

    def assemble(self, regions: Sequence[tuple[Sequence[fx.Node], Region]]) -> fx.GraphModule:
        graph = fx.Graph()
        graph.set_codegen(_BoxedCodeGen())
        copies: dict[fx.Node, fx.Node] = {}

        def outside(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, outside)
            return copies[node]

        ending_at = {run[-1]: region for run, region in regions}
        for node in self._module.graph.nodes:
            if (region := ending_at.get(node)) is not None:
                call = graph.call_function(region.as_function(), tuple(map(outside, region.operands)))
                for index, result in enumerate(region.results):
                    copies[result] = graph.call_function(operator.getitem, (call, index))
            elif node.op in ("placeholder", "output") or node in self._eager:
                outside(node)
        return fx.GraphModule(self._module, graph)
