"""A run of nodes from an AOTAutograd graph, compiled and callable on torch tensors."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from ... import _stages
from ..._base.errors import Error, UnsupportedOpError
from ..._base.signature import Signature, Symbol, TensorType
from ..._base.sizes import evaluate
from ..._decompose.aliasing import example, memory_order
from ..._decompose.build import build_graph
from ..._decompose.complex_numbers import as_pairs
from ..._decompose.symbols import SYMBOLIC_TYPES
from ..._decompose.walk import TraceError
from ..._graph.graph import Graph
from ..._graph.nodes import unsupported_ops_error
from ..._graph.size_text import InexpressibleError, print_expression
from ..._graph.specs import RANDOM_STATE, InputSpec, IntSpec, TensorSpec, WeightSpec, dtype_name
from ..._runtime.module import Module
from ..._sources.live.exported import origin_of

aten = torch.ops.aten

LABEL = "<torch.compile>"
_REMEMBERED_SIZES = 1024


@dataclass(frozen=True)
class Settings:
    """The back end's options. `passes` holds those that are for `Graph.lower`."""

    target: str
    tensor_device: torch.device
    passes: Mapping[str, Any]
    fallback: bool = True
    freeze: bool = False
    device: str | None = None
    threads: int | None = None
    cache: bool = True
    iree_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        _stages.resolve_target(self.target)
        _stages.resolve_options(self.passes)


class Rejected(Exception):
    """Some nodes of a region cannot be compiled."""

    def __init__(self, reasons: dict[fx.Node, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


def is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), SYMBOLIC_TYPES)


def _symbols_of(node: fx.Node) -> Iterator[Any]:
    value = node.meta.get("val")
    for size in value.shape if isinstance(value, Tensor) else [value]:
        if isinstance(size, SYMBOLIC_TYPES):
            yield from sorted(size.node.expr.free_symbols, key=str)


def _symbol_sources(graph: fx.Graph) -> dict[Any, tuple[fx.Node, int | None]]:
    """For each symbol, a placeholder that is it, or that has it as the size of an axis."""
    sources: dict[Any, tuple[fx.Node, int | None]] = {}
    for node in graph.find_nodes(op="placeholder"):
        value = node.meta.get("val")
        for axis, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                sources.setdefault(size.node.expr, (node, axis))
    return sources


def _order(value: Tensor) -> list[int] | None:
    """How to permute `value` to make it contiguous; None if it is, or if no permutation does."""
    order = memory_order(value)
    moved = [dim for dim in order or () if example(value.shape[dim]) != 1]
    return None if moved == sorted(moved) else order


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@dataclass
class _Variant:
    """The region as traced at some sizes. It serves all others that meet what that trace assumed."""

    graph: Graph
    fixed: dict[str, int]
    compiled: _stages.Compiled | None = None
    # By the identities of the frozen weights: their versions when loaded, and the module.
    modules: dict[tuple[int, ...], tuple[Any, Module]] = field(default_factory=dict)

    def accepts(self, sizes: Mapping[str, int]) -> bool:
        signature: Signature = self.graph.signature
        return (
            all(sizes[name] == value for name, value in self.fixed.items())
            and all(s.minimum <= sizes[s.name] <= (s.maximum or sizes[s.name]) for s in signature.symbols)
            and all(evaluate(i.value, sizes) == sizes[i.name] for i in signature.inputs if i.kind == "int")
            and all(evaluate(constraint, sizes) for constraint in signature.constraints)
        )


class Region:
    """Takes the values of `operands` and returns those of `results`, in eager's memory layouts.

    Modules take and return contiguous tensors, so each that is not is passed as its contiguous permutation.
    """

    def __init__(
        self,
        root: fx.GraphModule,
        settings: Settings,
        frozen: Collection[fx.Node],
        run: Sequence[fx.Node],
        recomputed: Collection[fx.Node],
        results: list[fx.Node],
    ) -> None:
        self._root, self._settings, self.results = root, settings, results
        inside, pending = set(run), list(run)
        while pending:
            for operand in pending.pop().all_input_nodes:
                if operand not in inside and operand in recomputed and not is_size(operand):
                    inside.add(operand)
                    pending.append(operand)
        self.copied = inside - set(run)
        self._nodes = [node for node in root.graph.nodes if node in inside]
        outer = dict.fromkeys(n for node in self._nodes for n in node.all_input_nodes if n not in inside)
        self._scalars = [node for node in outer if not isinstance(node.meta.get("val"), Tensor)]
        written = {node.args[0] for node in run if node.target is aten.copy_.default}
        self._weights = [node for node in outer if node in frozen and node not in written]
        self._tensors = [node for node in outer if node not in self._scalars and node not in self._weights]

        sources = _symbol_sources(root.graph)
        symbols = dict.fromkeys(symbol for node in outer for symbol in _symbols_of(node))
        for node in outer:
            if (node in self._scalars and not is_size(node)) or not set(_symbols_of(node)) <= sources.keys():
                self._reject_users(node, "an operand is not a tensor or a size of the inputs")
        self._names = {symbol: f"s{index}" for index, symbol in enumerate(symbols)}
        self._axes = [sources[symbol][1] for symbol in symbols]
        self.operands = [*(sources[symbol][0] for symbol in symbols), *self._tensors, *self._weights]
        self._operand_orders = [_order(node.meta["val"]) for node in self._tensors]
        self._result_orders = [_order(node.meta["val"]) for node in results]

        values = (source.meta["val"] for source in self.operands)
        self._variants = [
            self._trace(dict(zip(self._names.values(), self._sizes(values, example), strict=True)))
        ]
        self._by_sizes: dict[tuple[int, ...], _Variant] = {}

    def _reject_users(self, operand: fx.Node, reason: str) -> None:
        raise Rejected({user: reason for user in operand.users if user in self._nodes})

    def _sizes(self, operands: Any, convert: Callable[[Any], int]) -> tuple[int, ...]:
        pairs = zip(self._axes, operands, strict=False)
        return tuple(convert(value if axis is None else value.shape[axis]) for axis, value in pairs)

    def _trace(self, sizes: Mapping[str, int]) -> _Variant:
        # A module's symbols are positive, so any other value is compiled in.
        fixed = {name: value for name, value in sizes.items() if value < 1}
        texts = {s: f"({fixed[name]})" if name in fixed else name for s, name in self._names.items()}
        symbols = [Symbol(name, example=value) for name, value in sizes.items() if name not in fixed]
        graph, inputs, weights = self._describe(texts, [symbol.name for symbol in symbols])
        by_place = {str(origin_of(node, LABEL)): node for node in self._nodes}
        try:
            traced = build_graph(graph, inputs, weights=weights, symbols=symbols, source=LABEL)
            if error := unsupported_ops_error(traced.module.graph):
                raise error
        except (UnsupportedOpError, TraceError) as error:
            found = (
                {str(error.origin): error.reason}
                if isinstance(error, TraceError)
                else {op.location: op.reason for op in error.ops}
            )
            if reasons := {by_place[place]: reason for place, reason in found.items() if place in by_place}:
                raise Rejected(reasons) from error
            raise
        return _Variant(traced, fixed)

    def _describe(
        self, texts: Mapping[Any, str], names: Sequence[str]
    ) -> tuple[fx.Graph, list[InputSpec], list[WeightSpec]]:
        def text(node: fx.Node, size: Any) -> Any:
            try:
                return print_expression(size.node.expr, texts) if isinstance(size, SYMBOLIC_TYPES) else size
            except InexpressibleError:
                self._reject_users(node, f"the size {size} cannot be computed at run time")

        def type_of(node: fx.Node, order: Sequence[int] | None) -> TensorType:
            value = node.meta["val"]
            shape = tuple(text(node, value.shape[dim]) for dim in order or range(value.dim()))
            return TensorType(dtype_name(value.dtype), shape)

        graph = fx.Graph(self._root)
        integers = {name: graph.placeholder(name) for name in names}
        inputs: list[InputSpec] = [IntSpec(name, name) for name in names]
        copies = {node: graph.placeholder(f"input{i}") for i, node in enumerate(self._tensors)}
        for node, order in zip(self._tensors, self._operand_orders, strict=True):
            inputs.append(TensorSpec(copies[node].name, type_of(node, order)))
            if order:
                copies[node] = graph.call_function(aten.permute.default, (copies[node], _inverse(order)))
        weights = [WeightSpec(f"weight{i}", type_of(node, None)) for i, node in enumerate(self._weights)]
        for node, weight in zip(self._weights, weights, strict=True):
            copies[node] = graph.create_node("get_attr", weight.name)
        for node in self._scalars:
            copies[node] = graph.call_function(evaluate, (text(node, node.meta["val"]), integers))
        for node in self._nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"fxkiln": origin_of(node, LABEL)}
        pairs = zip(self.results, self._result_orders, strict=True)
        graph.output(
            tuple(
                graph.call_function(aten.permute.default, (copies[n], o)) if o else copies[n]
                for n, o in pairs
            )
        )
        return graph, inputs, weights

    def _variant(self, sizes: tuple[int, ...]) -> _Variant:
        named = dict(zip(self._names.values(), sizes, strict=True))
        variant = next((variant for variant in self._variants if variant.accepts(named)), None)
        if variant is None:
            try:
                self._variants.append(variant := self._trace(named))
            except Rejected as rejection:
                assert isinstance(rejection.__cause__, Error)
                raise rejection.__cause__ from None
        if len(self._by_sizes) >= _REMEMBERED_SIZES:
            self._by_sizes.clear()
        self._by_sizes[sizes] = variant
        return variant

    def _module(self, variant: _Variant, weights: Sequence[Tensor]) -> Module:
        key = tuple(map(id, weights))
        versions = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
        if (loaded := variant.modules.get(key)) is None or loaded[0] != versions:
            settings = self._settings
            if variant.compiled is None:
                where = _stages.tuned_for(settings.passes, settings.device, settings.threads)
                lowered = variant.graph.lower(
                    settings.target, cache=settings.cache, **settings.passes, **where
                )
                variant.compiled = lowered.compile(iree_flags=settings.iree_flags)
            used = {weight.name for weight in variant.graph.signature.weights}
            values = {
                f"weight{i}": as_pairs(w.detach()) for i, w in enumerate(weights) if f"weight{i}" in used
            }
            module = variant.compiled.load(
                device=settings.device, threads=settings.threads, weights=values or None, seed=0
            )
            for weight in weights if loaded is None else ():
                weakref.finalize(weight, variant.modules.pop, key, None)
            loaded = variant.modules[key] = (versions, module)
        return loaded[1]

    def as_function(self) -> Callable[..., list[Tensor]]:
        first, end = len(self._axes), len(self._axes) + len(self._tensors)

        def compiled_region(*operands: Any) -> list[Tensor]:
            sizes = self._sizes(operands, int)
            variant = self._by_sizes.get(sizes) or self._variant(sizes)
            module = self._module(variant, operands[end:])
            if RANDOM_STATE in variant.graph.weights:
                # As for eager's own draws, torch's generator then decides, seeded or restored as it may be.
                module.set_state({RANDOM_STATE: torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32)})
            pairs = zip(operands[first:end], self._operand_orders, strict=True)
            tensors = [tensor.permute(order) if order else tensor for tensor, order in pairs]
            results = module(*[size for size in sizes if size >= 1], *tensors)
            pairs = zip(results, self._result_orders, strict=True)
            # detach() hides that the result is a view, which autograd would not let the caller write to.
            return [result.permute(_inverse(order)).detach() if order else result for result, order in pairs]

        return compiled_region
