"""The one way from an FX graph, of torch-level or ATen calls and perhaps mutating, to a Graph."""

import hashlib
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from .._base.errors import Error, ReadError
from .._base.signature import Input, Output, Signature, Symbol, TensorType, Tree, Weight
from .._base.sizes import symbols_in
from .._graph import trees
from .._graph.eager import leaving_vmaps
from .._graph.exclusive import tracing_alone
from .._graph.graph import Graph
from .._graph.nodes import unsupported_ops_error
from .._graph.size_text import InexpressibleError
from .._graph.specs import (
    COMPLEX_PARTS,
    DTYPES,
    RANDOM_STATE,
    ConstantSpec,
    InputSpec,
    IntSpec,
    Origin,
    TensorSpec,
    WeightSpec,
)
from .bounds import Budget
from .complex_numbers import as_pairs
from .dispatch import Tracer
from .recorder import Recorder, first_call
from .registry import Refusal
from .rules import random
from .symbols import SYMBOLIC_TYPES, Sizes, example_value
from .walk import Interpreter, TraceError, live_nodes

__all__ = ["TraceError", "build_graph"]

_LARGEST_LITERAL = 4096


@dataclass(frozen=True)
class _Source:
    root: Any
    graph: fx.Graph
    label: str
    inputs: Sequence[InputSpec]
    weights: Sequence[WeightSpec]
    constraints: Sequence[str]
    autocast: torch.dtype | None
    is_bounded: bool


@tracing_alone()
def build_graph(
    module: fx.GraphModule | fx.Graph,
    inputs: Sequence[InputSpec],
    *,
    weights: Sequence[WeightSpec] = (),
    values: Mapping[str, Tensor] | None = None,
    symbols: Sequence[Symbol] = (),
    constraints: Sequence[str] = (),
    input_tree: Tree | None = None,
    output_tree: Tree | None = None,
    autocast: torch.dtype | None = None,
    source: str = "<graph>",
    assumptions: Sequence[str] = (),
    notes: Sequence[str] = (),
    is_bounded: bool = False,
) -> Graph:
    """Traces `module` once, on fake tensors, into functional primitives.

    A weight binds to the `get_attr` or placeholder whose target is one of its names, and `inputs` bind
    to the other placeholders in order. `values` holds the weights that are known, and is never read here.
    A symbol without an example gets one that satisfies the equalities that the graph demands.
    `autocast` runs the whole graph under CUDA autocast to that dtype.
    `is_bounded` limits how far operations are unrolled, for a source that is not the user's own code.
    """
    graph = module if isinstance(module, fx.Graph) else module.graph
    described = _Source(
        graph.owning_module, graph, source, inputs, weights, constraints, autocast, is_bounded
    )
    trace = _trace_with_workable_examples(described, _all_symbols(inputs, symbols))
    one_parameter_each = Tree("dict", (Tree(),) * len(inputs), tuple(spec.name for spec in inputs))
    try:
        signature = trace.signature(input_tree or one_parameter_each, output_tree)
    except InexpressibleError as error:
        message = f"a size of the inputs or results, {error}, cannot be computed from the inputs' sizes"
        raise unsupported_ops_error(trace.recorder.graph) or ReadError(message, source=source) from error
    known: Any = {} if values is None else values
    for spec in filter(_is_complex, weights):
        trace.added_values.update({n: as_pairs(known[n]) for n in (spec.name, *spec.aliases) if n in known})
    return Graph(
        signature=signature,
        module=_LazyGraphModule(trace.recorder.constants, trace.recorder.graph),
        original=_LazyGraphModule(trace.interpreter.attributes, trace.interpreter.eager),
        weights=ChainMap(trace.added_values, known) if trace.added_values else known,
        source=source,
        assumptions=tuple(assumptions),
        notes=tuple(notes),
    )


def _is_complex(spec: InputSpec | WeightSpec) -> bool:
    return isinstance(spec, TensorSpec | WeightSpec) and spec.type.dtype in COMPLEX_PARTS


def _all_symbols(inputs: Sequence[InputSpec], declared: Sequence[Symbol]) -> list[Symbol]:
    by_name = {symbol.name: symbol for symbol in declared}
    sizes = [
        size
        for spec in inputs
        if not isinstance(spec, ConstantSpec)
        for size in ([spec.value] if isinstance(spec, IntSpec) else spec.type.shape)
    ]
    names = dict.fromkeys(name for size in sizes for name in symbols_in(size))
    return [by_name.get(name, Symbol(name)) for name in names]


def _trace_with_workable_examples(source: _Source, symbols: Sequence[Symbol]) -> "_Trace":
    examples: dict[str, int] | None = {symbol.name: example_value(symbol) for symbol in symbols}
    failures: list[Error] = []
    while examples is not None and len(failures) <= 2 * len(symbols):
        sizes = Sizes(symbols, examples)
        try:
            return _Trace(source, sizes)
        except TraceError as error:
            failures.append(error)
            examples = sizes.repaired_examples()
    raise failures[-1]


class _Trace:
    def __init__(self, source: _Source, sizes: Sizes) -> None:
        self.source = source
        self.sizes = sizes
        self.recorder = Recorder(sizes, Origin("inputs", source.label, 0))
        self.tracer = Tracer(
            self.recorder, Budget(len(source.graph.nodes) if source.is_bounded else math.inf)
        )
        self.interpreter = Interpreter(self.tracer, source.label, source.autocast)
        self.added_values: dict[str, Tensor] = {}
        self._inputs: list[tuple[Any, fx.Node | None]] = []
        self._weights: list[tuple[WeightSpec, Tensor]] = []
        self._complex: list[fx.Node] = []
        with self.tracer.tracing(), leaving_vmaps():
            try:
                self._run()
            finally:
                self.interpreter.close()
        self._hoist_large_constants()

    def _run(self) -> None:
        source, recorder = self.source, self.recorder
        for constraint in source.constraints:
            if not self.sizes.assume(constraint):
                raise TraceError(f"the example sizes do not satisfy {constraint}", recorder.origin)
        result = self.interpreter.run(source.root, source.graph, self._bind_placeholders())
        self.interpreter.close()
        self._output_tree = trees.flatten(self.interpreter.values(result))[1]
        parts = [part for leaf in trees.flatten(result)[0] for part in self.interpreter.unpack(leaf)]
        try:
            returned = [self.interpreter.as_result(part) for part in parts]
        except Refusal as refusal:
            raise self.tracer.refusal("a result", str(refusal)) from refusal
        self.tracer.scalars.assert_assumptions()
        if any(self._mutated(recorder.literal(real)) for real in recorder.constants.values()):
            raise ReadError(
                "the graph writes to a constant that is not one of its weights", source=source.label
            )
        if (random_state := self.tracer.draws.state) is not None:
            random.advance(random_state)
            self._add_weight(RANDOM_STATE, random_state, "seed")
        self._outputs = self.interpreter.values([value for value, _ in returned])
        self._output_wrappings = [wrapping for _, wrapping in returned]
        self.interpreter.eager.output(tuple(value for value, _ in returned))
        state = [*(value for value, _ in self._inputs), *(tensor for _, tensor in self._weights)]
        tensors = [value for value in self._outputs if isinstance(value, Tensor)]
        recorder.finish([recorder.read(tensor) for tensor in (*tensors, *filter(self._mutated, state))])

    def _bind_placeholders(self) -> list[Any]:
        source = self.source
        weight_names = {name for spec in source.weights for name in (spec.name, *spec.aliases)}
        placeholders = source.graph.find_nodes(op="placeholder")
        taking_inputs = [node for node in placeholders if node.target not in weight_names]
        if len(taking_inputs) != len(source.inputs):
            message = f"the graph takes {len(taking_inputs)} inputs, but {len(source.inputs)} are described"
            raise ReadError(message, source=source.label)
        bound = {
            node: self._bind_input(node, spec)
            for node, spec in zip(taking_inputs, source.inputs, strict=True)
        }
        live = live_nodes(source.graph)
        needed = {node.target for user in live for node in user.all_input_nodes}
        submodules = tuple(f"{node.target}." for node in live if node.op == "call_module")
        for spec in source.weights:
            names = (spec.name, *spec.aliases)
            if any(name in needed or name.startswith(submodules) for name in names):
                self.recorder.origin = Origin(spec.name, source.label, 0)
                tensor, _ = self._tensor_placeholder(spec)
                self._weights.append((spec, tensor))
                node = self._source_placeholder(spec, tensor)
                self.interpreter.weights.update(dict.fromkeys(names, node))
        self.recorder.origin = Origin("inputs", source.label, 0)
        joined = {node: self._as_complex(node) for node in self._complex}
        weights = self.interpreter.weights
        weights.update({name: joined[node] for name, node in weights.items() if node in joined})
        bound.update({n: joined[v] for n, v in bound.items() if isinstance(v, fx.Node) and v in joined})
        return [bound[n] if n in bound else weights.get(str(n.target)) for n in placeholders]

    def _as_complex(self, pairs: fx.Node) -> fx.Node:
        # The caller's tensor may be conjugated lazily, and then the module gets a copy.
        self.recorder.value(self.interpreter.values(pairs)).storage.frozen = True
        return self.interpreter.call(torch.view_as_complex, (pairs,))

    def _source_placeholder(self, spec: InputSpec | WeightSpec, value: Any) -> fx.Node:
        node = self.interpreter.placeholder(spec.name, value)
        if _is_complex(spec):
            self._complex.append(node)
        return node

    def _bind_input(self, placeholder: fx.Node, spec: InputSpec) -> Any:
        self.recorder.origin = placeholder.meta.get("fxkiln") or Origin(spec.name, self.source.label, 0)
        if isinstance(spec, ConstantSpec):
            self._inputs.append((spec.value, None))
            return spec.value
        if isinstance(spec, IntSpec):
            value = self.sizes.parse(spec.value)
            node = self.recorder.placeholder(spec.name, value)
        else:
            value, node = self._tensor_placeholder(spec)
        self._inputs.append((value, node))
        return self._source_placeholder(spec, value)

    def _tensor_placeholder(self, spec: TensorSpec | WeightSpec) -> tuple[Tensor, fx.Node]:
        if _is_complex(spec):
            spec = TensorSpec(spec.name, TensorType(COMPLEX_PARTS[spec.type.dtype], (*spec.type.shape, 2)))
        if spec.type.dtype not in DTYPES:
            raise self.tracer.refusal(spec.name, f"inputs and weights cannot be {spec.type.dtype}")
        shape = [self.sizes.parse(size) for size in spec.type.shape]
        strides = spec.strides and [self.sizes.parse(stride) for stride in spec.strides]
        offset = spec.storage_offset if isinstance(spec, TensorSpec) else 0
        tensor = self.recorder.blank(shape, DTYPES[spec.type.dtype], strides, offset)
        self.tracer.inputs.add(id(tensor))
        return tensor, self.recorder.placeholder(spec.name, tensor)

    def _add_weight(self, name: str, tensor: Tensor, role: Any) -> None:
        self._weights.append((WeightSpec(name, self._type(tensor), role=role), tensor))
        with self.interpreter.eager.inserting_before(first_call(self.interpreter.eager)):
            self.interpreter.placeholder(name, tensor)

    def _hoist_large_constants(self) -> None:
        """Turns them into weights, named by content because entry points share weights by name."""
        recorder = self.recorder
        if self.tracer.draws.state is not None:
            self.added_values[RANDOM_STATE] = torch.zeros(2, dtype=torch.int32)
        hoisted: dict[str, fx.Node] = {}
        for node in list(recorder.graph.find_nodes(op="get_attr")):
            real = recorder.constants[node.target] = recorder.constants[node.target].detach().cpu()
            if real.numel() <= _LARGEST_LITERAL or "unsupported" in node.meta:
                continue
            digest = hashlib.sha256(str(node.meta["type"]).encode())
            digest.update(real.contiguous().view(-1).view(torch.uint8).numpy().data)
            name = f"fxkiln.constant_{digest.hexdigest()[:16]}"
            if name not in hoisted:
                with recorder.graph.inserting_before(first_call(recorder.graph)):
                    hoisted[name] = recorder.graph.placeholder(name.replace(".", "_"))
                hoisted[name].meta = dict(node.meta)
                self.added_values[name] = real
                self._add_weight(name, recorder.literal(real), "constant")
            node.replace_all_uses_with(hoisted[name])
            recorder.graph.erase_node(node)

    def _mutated(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.recorder.value(value).storage.version > 0

    def _type(self, tensor: Tensor) -> TensorType:
        return self.recorder.tensor_type(tensor.dtype, tensor.shape)

    def signature(self, input_tree: Tree, output_tree: Tree | None) -> Signature:
        pairs = zip(self.source.inputs, self._inputs, strict=True)
        return Signature(
            inputs=tuple(self._input(spec.name, value, node) for spec, (value, node) in pairs),
            outputs=tuple(self._output(value) for value in self._outputs),
            input_tree=trees.wrapped(
                input_tree, ("complex" if _is_complex(spec) else None for spec in self.source.inputs)
            ),
            output_tree=trees.wrapped(output_tree or self._output_tree, iter(self._output_wrappings)),
            weights=tuple(
                Weight(spec.name, self._type(tensor), self._mutated(tensor), spec.aliases, spec.role)
                for spec, tensor in self._weights
            ),
            symbols=self.sizes.symbols(),
            constraints=self.sizes.constraints(),
            data_sizes=self.sizes.data_sizes(self.recorder.data_sizes),
        )

    def _input(self, name: str, value: Any, node: fx.Node | None) -> Input:
        if node is None:
            return Input(name, "constant", value=value)
        if not isinstance(value, Tensor):
            return Input(name, "int", value=self.sizes.text(value))
        mutated = self._mutated(value)
        return Input(name, "tensor", self._type(value), mutated=mutated, used=mutated or bool(node.users))

    def _output(self, value: Any) -> Output:
        if isinstance(value, Tensor):
            same = (index for index, (tensor, _) in enumerate(self._inputs) if tensor is value)
            return Output(
                "tensor", self._type(value), alias=next(same, None) if self._mutated(value) else None
            )
        if isinstance(value, SYMBOLIC_TYPES):
            if not value.node.expr.free_symbols:
                return Output("constant", value=value.node.pytype(value.node.expr))
            return Output("scalar", value=self.sizes.text(value))
        if value is None or isinstance(value, bool | int | float | str):
            return Output("constant", value=value)
        message = f"the graph returns a {type(value).__name__}, which is not a tensor, number or string"
        raise ReadError(message, source=self.source.label)
