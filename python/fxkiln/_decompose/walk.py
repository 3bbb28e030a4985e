"""Runs a source graph under the tracer, and copies it into one that eager runs on the CPU."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops import auto_functionalize
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import TreeSpec

from .._base.errors import Error, ReadError
from .._graph.specs import Origin
from .._graph.trees import Wrapping
from . import autocast, bounds
from .complex_numbers import as_pairs
from .cpu_equivalents import cpu_equivalent
from .dispatch import Tracer
from .higher_order import OPERATORS, Operator
from .registry import Refusal
from .run_time_floats import version_for
from .scalars import depends_on_data
from .state import leaves

aten = torch.ops.aten

_ACCELERATOR = re.compile(r"(cuda|xpu|mps|hpu|npu|xla|meta)(:\d+)?")
_IGNORED = {
    "_set_grad_enabled",
    "_log_api_usage_once",
    "_assert_tensor_metadata.default",
    "sym_constrain_range_for_size.default",
}
# Higher-order operators that a plain function computes.
_WRITTEN_OUT: dict[str, Callable[..., Any]] = {
    "flat_apply": lambda *args, **kwargs: torch.ops.higher_order.flat_apply(*args, **kwargs),
    "auto_functionalized": auto_functionalize.auto_functionalized_dense,
    "auto_functionalized_v2": auto_functionalize.auto_functionalized_v2_dense,
}


class TraceError(ReadError):
    """A node of the source cannot be run on the types that reach it."""

    def __init__(self, message: str, origin: Origin) -> None:
        super().__init__(f"{origin.node}: {message}", source=origin.file, line=origin.line or None)
        self.origin = origin


def live_nodes(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that an output or a side effect may depend on."""
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if not _is_pure(node) or any(user in live for user in node.users):
            live.add(node)
    return [node for node in graph.nodes if node in live]


def _is_pure(node: fx.Node) -> bool:
    if node.op == "get_attr" or node.target in (operator.getitem, operator.mul, operator.add):
        return True
    if isinstance(node.target, torch._ops.OpOverload):
        schemas = [node.target._schema]
    elif isinstance(node.target, torch._ops.OpOverloadPacket):
        schemas = [s for s in node.target._schemas.values() if not any(a.is_out for a in s.arguments)]
    else:
        return False
    # Batch and instance norms update their statistics without saying so in their schemas.
    return "out" not in node.kwargs and all(
        s.returns and not s.is_mutable and "_norm" not in s.name for s in schemas
    )


def _attribute(root: Any, path: str) -> Any:
    for name in path.split("."):
        root = getattr(root, name)
    return root


def _is_object(value: Any) -> bool:
    """Whether FX could not print it as an argument."""
    return callable(value) or isinstance(value, TreeSpec)


def _on_cpu(value: Any) -> Any:
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and _ACCELERATOR.fullmatch(value))
    return torch.device("cpu") if is_device else value


class Interpreter:
    """Values are nodes of `eager`, the copy; `traced` has the tracer's value for each."""

    def __init__(self, tracer: Tracer, source: str, cuda_autocast: torch.dtype | None) -> None:
        self.tracer = tracer
        self.source = source
        self.eager = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self.traced: dict[fx.Node, Any] = {}
        self.weights: dict[str, fx.Node] = {}
        self._cuda_autocast = [cuda_autocast]
        self._cpu_autocast: list[fx.Node] = []

    def placeholder(self, name: str, value: Any) -> fx.Node:
        node = self.eager.placeholder(name)
        node.target = node.name
        node.meta["fxkiln"] = self.tracer.recorder.origin
        self.traced[node] = value
        return node

    def run(self, root: Any, graph: fx.Graph, arguments: Sequence[Any], prefix: str = "") -> Any:
        env: dict[fx.Node, Any] = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
        outer = self.tracer.recorder.origin
        for node in live_nodes(graph):
            if node.op == "placeholder":
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
            if node.op == "output":
                return args[0]
            origin = node.meta.get("fxkiln") or Origin(node.name, outer.file, outer.line, outer.model)
            self.tracer.recorder.origin = origin
            try:
                env[node] = self._run_node(root, prefix, node, args, kwargs)
            except Error:
                raise
            except Refusal as refusal:
                raise self.tracer.refusal(_describe(node), str(refusal)) from refusal
            except GuardOnDataDependentSymNode as error:
                reason = "a size or a decision depends on tensor values"
                raise self.tracer.refusal(_describe(node), reason) from error
            except Exception as error:
                summary = str(error).strip().split("\n")[0] or type(error).__name__
                raise TraceError(f"{_describe(node)} failed: {summary}", origin) from error
        raise TraceError("the graph returns nothing", self.tracer.recorder.origin)

    def close(self) -> None:
        """Leaves the autocast regions that the source left open, or that an error cut short."""
        while self._cpu_autocast:
            self._exit_autocast(self._cpu_autocast[-1])

    def values(self, structure: Any) -> Any:
        return fx.map_arg(structure, self.traced.__getitem__)

    def unpack(self, value: Any) -> list[Any]:
        """The leaves of `value`, which may be one node with several results."""
        parts = self.traced[value] if isinstance(value, fx.Node) else None
        if not isinstance(parts, list | tuple):
            return [value]
        items = [self.call(operator.getitem, (value, index)) for index in range(len(parts))]
        return [leaf for item in items for leaf in self.unpack(item)]

    def as_result(self, value: Any) -> tuple[Any, Wrapping | None]:
        """A result as something that a module can return, and how the runtime turns it back."""
        traced = self.values(value)
        if isinstance(traced, Tensor) and traced.is_complex():
            return self.call(as_pairs, (value,)), "complex"
        if depends_on_data(traced):
            tensor = self.tracer.scalars.tensor(traced)
            return self._add(
                "call_function", torch.tensor, (value,), {"dtype": tensor.dtype}, tensor
            ), "number"
        return value, None

    def _run_node(self, root: Any, prefix: str, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if node.op == "get_attr":
            return self.weights.get(prefix + target) or self._constant(_attribute(root, target))
        if node.op == "call_module":
            return self._call_module(_attribute(root, target), f"{prefix}{target}.", args, kwargs)
        name = getattr(target, "__name__", target)
        if name in _IGNORED:
            return None
        if target is operator.getitem and isinstance(args[0], list | tuple | dict):
            return args[0][args[1]]
        if name == "_enter_autocast":
            return self._enter_autocast(*args, **kwargs)
        if name == "_exit_autocast":
            return self._exit_autocast(args[0])
        if isinstance(target, torch._ops.HigherOrderOperator):
            return self._higher_order(name, args, kwargs)
        args, kwargs = fx.node.map_aggregate((args, kwargs), _on_cpu)
        args, kwargs = self._autocast(target, args, kwargs, node.meta.get("dtype"))
        kind, target, args, kwargs = cpu_equivalent(node.op, target, args, kwargs)
        result = self.call(target, args, kwargs, kind, node.name)
        return self._as_annotated(node, result)

    def _as_annotated(self, node: fx.Node, result: fx.Node) -> fx.Node:
        value, dtype, shape = self.traced[result], node.meta.get("dtype"), node.meta.get("shape")
        if not isinstance(value, Tensor):
            return result
        # The secondary results of an operation differ between CUDA and the CPU.
        if node.target is operator.getitem and not isinstance(self.values(result.args[0]), Tensor):
            differs = dtype is not None and value.dtype != dtype
            return self.call(aten._to_copy.default, (result,), {"dtype": dtype}) if differs else result
        if dtype is not None and value.dtype != dtype:
            raise TypeError(f"it gives {value.dtype}, but the source says {dtype}")
        if shape is not None and not _could_match(value.shape, shape):
            raise TypeError(f"it gives shape {list(value.shape)}, but the source says {list(shape)}")
        return result

    def call(
        self, target: Any, args: Any, kwargs: Any = None, kind: str = "call_function", name: str | None = None
    ) -> fx.Node:
        operands, named = self.values((tuple(args), kwargs or {}))
        bounds.check_call(target, operands)
        draws, drawn = self.tracer.draws, self.tracer.draws.count
        function = getattr(type(operands[0]), target) if kind == "call_method" else target
        value = version_for(function, operands, named)(*operands, **named)
        bounds.check_value(value)
        node = self._add(kind, target, args, kwargs, value, name)
        if draws.count > drawn:
            node.meta["draws"] = range(drawn, draws.count), draws.dtypes
        return node

    def _add(self, kind: str, target: Any, args: Any, kwargs: Any, value: Any, name: Any = None) -> fx.Node:
        node = self.eager.create_node(kind, target, tuple(args), kwargs, name)
        node.meta["fxkiln"] = self.tracer.recorder.origin
        self.traced[node] = value
        return node

    def _constant(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._hold(value, self.tracer.literal(value))

    def _hold(self, value: Any, traced: Any) -> fx.Node:
        name = f"_attribute{len(self.attributes)}"
        self.attributes[name] = value
        return self._add("get_attr", name, (), None, traced)

    def _call_module(self, module: Any, prefix: str, args: Any, kwargs: Any) -> Any:
        if isinstance(module, fx.GraphModule) and not kwargs:
            return self.run(module, module.graph, args, prefix)
        names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
        state = {name: self.weights[prefix + name] for name in names if prefix + name in self.weights}
        return self.call(run_module, (self._hold(module, module), state, args, kwargs))

    def _autocast(self, target: Any, args: Any, kwargs: Any, annotated: Any) -> tuple[Any, Any]:
        region = self._cuda_autocast[-1]
        if (region is None and annotated is None) or self._cpu_autocast:
            return args, kwargs
        operands = list(leaves(self.values((args, list(kwargs.values())))))
        dtypes = [operand.dtype for operand in operands if isinstance(operand, Tensor)]
        wanted = autocast.operand_dtype(target, dtypes, region, annotated)
        if wanted is None:
            return args, kwargs

        def cast(operand: fx.Node) -> fx.Node:
            dtype = getattr(self.traced[operand], "dtype", None)
            needed = dtype in autocast.CASTABLE and dtype != wanted
            return self.call(aten._to_copy.default, (operand,), {"dtype": wanted}) if needed else operand

        return fx.map_arg((args, kwargs), cast)

    def _enter_autocast(self, device_type: str, dtype: Any = None, enabled: bool = True, *_: Any) -> Any:
        if device_type != "cpu":
            self._cuda_autocast.append((dtype or torch.float16) if enabled else None)
            return None
        region = self.call(torch.amp.autocast_mode._enter_autocast, ("cpu", dtype, enabled, False))
        self._cpu_autocast.append(region)
        return region

    def _exit_autocast(self, region: fx.Node | None) -> None:
        if region is None:
            self._cuda_autocast.pop()
        else:
            self.call(torch.amp.autocast_mode._exit_autocast, (self._cpu_autocast.pop(),))

    def _inline(self, body: fx.GraphModule, operands: Sequence[Any]) -> Any:
        return self.run(body, body.graph, operands)

    def _higher_order(self, name: str, args: Any, kwargs: Any) -> Any:
        if name in _WRITTEN_OUT:
            held = fx.node.map_aggregate(args, lambda x: self._hold(x, x) if _is_object(x) else x)
            return self.call(_WRITTEN_OUT[name], held, kwargs)
        if name in ("wrap", "tag_activation_checkpoint"):
            return self._inline(args[0], args[1:])
        if name == "wrap_with_set_grad_enabled":
            return self._inline(args[1], args[2:])
        if name == "invoke_subgraph":
            return self._inline(args[0], list(leaves(args[2:])))
        if name == "wrap_with_autocast":
            region = self._enter_autocast(*args[:3])
            result = self._inline(args[4], args[5:])
            self._exit_autocast(region)
            return result
        if name == "cond" and isinstance(condition := self.values(args[0]), bool):
            return self._inline(args[1 if condition else 2], args[3])
        if name == "flex_attention":  # Of its block mask, only the function counts.
            args = (*args[:4], args[4][-1], *args[5:])
        if name in OPERATORS and not kwargs:
            return self._control_flow(OPERATORS[name], args)
        raise Refusal(f"the higher-order operator {name} is not supported")

    def _control_flow(self, known: Operator, args: Sequence[Any]) -> fx.Node:
        copies: dict[int, fx.GraphModule] = {}
        origin = self.tracer.recorder.origin

        def run(position: int, *operands: Any) -> Any:
            body = args[position]
            inner = Interpreter(self.tracer, self.source, self._cuda_autocast[-1])
            self.tracer.budget.spend(len(body.graph.nodes) * (position in copies))
            drawn = self.tracer.draws.count
            result = inner._inline(body, [inner.placeholder("operand", value) for value in operands])
            inner.eager.output(result)
            copy = fx.GraphModule(inner.attributes, inner.eager)
            copies[position] = copy
            # Each step that is written out draws numbers of its own, which a replay must find.
            if self.tracer.draws.count > drawn:
                drawing.setdefault(position, {})[drawn] = copy
            self.tracer.recorder.origin = origin
            return inner.values(result)

        drawing: dict[int, dict[int, fx.GraphModule]] = {}
        is_graph = [isinstance(each, fx.GraphModule) for each in args]
        value = known.trace(
            *(functools.partial(run, n) if is_graph[n] else self.values(each) for n, each in enumerate(args))
        )

        def held(position: int) -> Any:
            steps = [self._hold(copy, None) for copy in drawing.get(position, {}).values()]
            if len(steps) < 2:
                return self._hold(copies[position], None)
            return self._add("call_function", in_turn, steps, None, None)

        operands = [held(n) if is_graph[n] else each for n, each in enumerate(args)]
        return self._add("call_function", known.run, operands, None, value)


def in_turn(*functions: Callable[..., Any]) -> Callable[..., Any]:
    remaining = iter(functions)
    return lambda *operands: next(remaining)(*operands)


def run_module(module: Any, state: Any, args: Any, kwargs: Any) -> Any:
    return torch.func.functional_call(module, dict(state), tuple(args), dict(kwargs))


def _could_match(actual: Sequence[Any], annotated: Sequence[Any]) -> bool:
    sizes = zip(actual, annotated, strict=True)
    return len(actual) == len(annotated) and all(
        a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int)
    )


def _describe(node: fx.Node) -> str:
    target = node.target
    return str(target) if hasattr(target, "_schema") else getattr(target, "__name__", str(target))
