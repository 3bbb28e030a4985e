"""An ExportedProgram as the arguments of `build_graph`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..._base.errors import CaptureError
from ..._base.signature import Size, Symbol, TensorType
from ..._graph.size_text import InexpressibleError, print_expression
from ..._graph.specs import ConstantSpec, InputSpec, IntSpec, Origin, TensorSpec, WeightSpec, dtype_name
from .failures import LIBRARIES
from .subclasses import open_subclasses

aten = torch.ops.aten

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in (\S+)\n\s*(.*)')
_UNREACHABLE = 2**62


def origin_of(node: fx.Node, label: str) -> Origin:
    """The innermost frame of the model's own code that made `node`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(LIBRARIES)]
    if not own:
        return Origin(node.name, label, 0)
    file, line, function, code = own[-1]
    return Origin(node.name, file, int(line), f"in {function}: {code.strip()}")


def tensor_type(tensor: Tensor) -> TensorType:
    return TensorType(dtype_name(tensor.dtype), tuple(tensor.shape))


def tied_weights(tensors: Mapping[str, Tensor], constants: set[str]) -> list[WeightSpec]:
    """One weight per distinct tensor, under the first of its names."""
    groups: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise CaptureError(f"the weight {name} is sparse or quantised; only dense tensors are supported")
        place = tensor.data_ptr() if tensor.numel() and not tensor.is_meta else id(tensor)
        groups.setdefault((place, tensor.dtype, tensor.shape, tensor.stride()), []).append(name)
    return [
        WeightSpec(
            name,
            tensor_type(tensors[name]),
            tuple(aliases),
            tensors[name].stride(),
            "constant" if {name, *aliases} <= constants else "checkpoint",
        )
        for name, *aliases in groups.values()
    ]


@dataclass
class Unlifted:
    """The program's graph with weights as attributes and mutations as writes."""

    graph: fx.Graph
    weights: list[WeightSpec]
    values: dict[str, Tensor]
    # The program's own fake value for each user input.
    examples: list[Any]


def unlift(program: ExportedProgram, label: str, prefix: str = "") -> Unlifted:
    """`prefix` is dropped from the names of weights."""
    signature = program.graph_signature
    root = torch.nn.Module()
    for node in program.graph.find_nodes(op="get_attr"):
        setattr(root, node.target, getattr(program.graph_module, node.target))
    for name, child in program.graph_module.named_children():
        root.add_module(name, child)
    graph = fx.Graph(root)  # type: ignore[arg-type]
    copies: dict[fx.Node, fx.Node] = {}
    written: dict[Any, fx.Node] = {}
    tensors: dict[str, Tensor] = {}
    constants: set[str] = set()
    examples: list[Any] = []
    stored = {**program.constants, **program.state_dict}
    for node, spec in zip(program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            copies[node] = written[node.name] = graph.create_node("placeholder", f"input {len(examples)}")
            examples.append(node.meta.get("val", getattr(spec.arg, "value", None)))
            continue
        value = stored.get(spec.target or "")
        if not isinstance(value, Tensor):
            raise CaptureError(f"{label} takes a {spec.kind.name.lower()} input, which is not supported")
        if spec.kind == InputKind.CONSTANT_TENSOR and all(
            u.target is aten.lift_fresh_copy.default for u in node.users
        ):
            name = f"literal {len(copies)}"
            setattr(root, name, value.detach())
        else:
            name = str(spec.target).removeprefix(prefix)
            tensors[name] = value
            if spec.target not in program.state_dict:
                constants.add(name)
        copies[node] = written[spec.target] = graph.create_node("get_attr", name, name=node.name)
    for node in program.graph.nodes:
        if node.op not in ("placeholder", "output"):
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"fxkiln": origin_of(node, label)}
            if isinstance(node.meta.get("val"), Tensor):
                copies[node].meta["dtype"] = node.meta["val"].dtype
    results = fx.map_arg(program.graph.output_node().args[0], copies.__getitem__)
    graph.output(tuple(_write_back(graph, signature.output_specs, results, written)))
    open_subclasses(graph, tensors, constants)
    values = {name: tensor.detach() for name, tensor in tensors.items() if not tensor.is_meta}
    return Unlifted(graph, tied_weights(tensors, constants), values, examples)


def _write_back(graph: fx.Graph, specs: Any, results: Any, written: Mapping[Any, fx.Node]) -> list[Any]:
    """Turns the mutation outputs of a functionalised program into writes, and returns the others."""
    mutations = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION, OutputKind.USER_INPUT_MUTATION)
    pairs = list(zip(specs, results, strict=True))
    if not any(spec.kind in mutations for spec, _ in pairs):
        return list(results)
    # Any result may be a view of something that is about to be overwritten.
    saved = {r: graph.call_function(aten.clone.default, (r,)) for _, r in pairs if _is_tensor(r, written)}
    for spec, result in pairs:
        if spec.kind in mutations:
            graph.call_function(aten.copy_.default, (written[spec.target], saved[result]))
    return [saved.get(result, result) for spec, result in pairs if spec.kind not in mutations]


def _is_tensor(result: Any, written: Mapping[Any, fx.Node]) -> bool:
    return isinstance(result, fx.Node) and ("dtype" in result.meta or result in written.values())


@dataclass
class DynamicSizes:
    """Our symbols for the dynamic sizes of a program's inputs, and what its trace assumed of them."""

    symbols: dict[str, Symbol] = field(default_factory=dict)
    constraints: list[str] = field(default_factory=list)
    # For each of the program's symbols, our size.
    texts: dict[Any, str] = field(default_factory=dict)
    _stated: list[tuple[Size, Any]] = field(default_factory=list)
    _env: Any = None

    def declared(self, place: str, dim: Any, example: int, traced: Any, least: int) -> Size:
        """The size for a `torch.export.Dim` that the program traced as `traced`, and its lowest value."""
        root = getattr(dim, "root", dim)
        named = hasattr(root, "__name__")
        if not named and not isinstance(traced, torch.SymInt):
            return traced
        name = root.__name__ if named else self._fresh_name()
        scale, offset = (dim.fn(1) - dim.fn(0), dim.fn(0)) if root is not dim else (1, 0)
        maximum = root.max if root.max is not None and root.max < _UNREACHABLE else None
        symbol = Symbol(
            name, max(root.min or 0, least), maximum and int(maximum), (example - offset) // scale
        )
        fits = symbol.minimum <= (example - offset) / scale <= (maximum or _UNREACHABLE)
        if not fits or (example - offset) % scale or self.symbols.setdefault(name, symbol) != symbol:
            raise CaptureError(f"{place} is {example}, which does not fit the dynamic dimension {dim!r}")
        text = name if root is dim else f"({scale}*{name} + {offset})"
        self.note(text, traced)
        return text

    def inferred(self, traced: Any, ranges: Mapping[Any, Any]) -> Size:
        """The size that the program itself states."""
        if not isinstance(traced, torch.SymInt):
            return traced
        self._env = traced.node.shape_env
        for symbol in sorted(traced.node.expr.free_symbols - self.texts.keys(), key=str):
            name = self.texts[symbol] = self._fresh_name()
            bounds = next((r for key, r in ranges.items() if str(key) == str(symbol)), None)
            bounds = bounds or self._env.var_to_range[symbol]
            minimum = int(max(bounds.lower, 1))
            maximum = int(bounds.upper) if bounds.upper < _UNREACHABLE else None
            hint = self._env.backed_var_to_val.get(symbol)
            self.symbols[name] = Symbol(
                name, minimum, maximum, None if hint is None else max(int(hint), minimum)
            )
        return self._print(traced.node.expr)

    def note(self, text: str, traced: Any) -> None:
        """Records that the program traced our size `text` as `traced`."""
        if isinstance(traced, torch.SymInt):
            self._env = traced.node.shape_env
            traced = traced.node.expr
            if traced.is_Symbol and traced not in self.texts:
                self.texts[traced] = text
                return
        self._stated.append((text, sympy.sympify(traced)))

    def _fresh_name(self) -> str:
        return next(
            name for index in range(len(self.symbols) + 1) if (name := f"s{index}") not in self.symbols
        )

    def _print(self, expr: Any) -> str:
        try:
            return print_expression(expr, self.texts)
        except InexpressibleError as error:
            raise CaptureError(
                f"the model depends on its input sizes through {expr}, which cannot be checked"
            ) from error

    def add_guards(self) -> None:
        """Call it once every input has been described."""
        self.constraints += [f"{text} == {self._print(expr)}" for text, expr in self._stated]
        if self._env is None:
            return
        deferred = [a for assertions in self._env.deferred_runtime_asserts.values() for a in assertions]
        for guard in (*self._env.guards, *deferred):
            expr = self._env.replace(guard.expr)
            reachable = all(abs(number) < _UNREACHABLE for number in expr.atoms(sympy.Integer))
            if expr.free_symbols and expr.free_symbols <= self.texts.keys() and reachable:
                self.constraints.append(self._print(expr))


def input_spec(name: str, example: Any, sizes: Sequence[Size]) -> InputSpec:
    """`sizes` is the shape of a tensor, the value of an integer, or empty for a constant."""
    if isinstance(example, Tensor):
        type_ = TensorType(dtype_name(example.dtype), tuple(sizes))
        if any(isinstance(size, str) for size in sizes):
            return TensorSpec(name, type_)
        return TensorSpec(name, type_, tuple(map(int, example.stride())), int(example.storage_offset()))
    return IntSpec(name, sizes[0]) if sizes else ConstantSpec(name, example)
