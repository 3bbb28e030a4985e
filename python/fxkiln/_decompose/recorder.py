"""The graph of primitives under construction, and the traced tensors that stand for its nodes."""

import contextlib
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._mode_utils import no_dispatch

from .._base.signature import TensorType
from .._graph import control
from .._graph.nodes import REAL, SIZE
from .._graph.size_text import InexpressibleError
from .._graph.specs import DTYPE_NAMES, Origin, dtype_name
from .aliasing import Storage, Value, dense_strides, write_through
from .regions import Region, outline_bodies
from .registry import Refusal
from .symbols import SYMBOLIC_TYPES, Sizes

aten = torch.ops.aten


_CPU = torch.device("cpu")


class Recorder:
    """Nodes carry `meta["fxkiln"]`, their Origin, and after `finish` `meta["type"]`, their TensorType
    (a tuple of them for several results). One without a lowering has `meta["unsupported"]`, the reason.
    """

    def __init__(self, sizes: Sizes, origin: Origin) -> None:
        self.sizes = sizes
        self.origin = origin
        self.fake_mode = FakeTensorMode(shape_env=sizes.env, allow_fallback_kernels=False)
        self.graph = fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self._values: dict[int, Value] = {}
        self._literals: dict[int, tuple[Tensor, Tensor]] = {}
        self._scalars: dict[Any, fx.Node] = {}
        self.region = Region()
        # After `finish`, the symbols that depend on tensor values and that some size or operand has.
        self.data_sizes: set[Any] = set()

    @contextlib.contextmanager
    def entering(self) -> Iterator[Region]:
        """What is recorded meanwhile is the body of a branch or a loop."""
        outer = self.region
        self.region = Region(outer)
        try:
            yield self.region
        finally:
            self.region = outer

    @contextlib.contextmanager
    def back_at(self, node: fx.Node) -> Iterator[None]:
        """What is recorded meanwhile goes just before `node`."""
        saved = self.region, self.origin, self._scalars
        self.region, self.origin, self._scalars = node.meta["region"], node.meta["fxkiln"], {}
        with self.graph.inserting_before(node):
            yield
        self.region, self.origin, self._scalars = saved

    def measure(self, number: Any, value: Tensor) -> fx.Node:
        """Records that the symbol `number` is `value`. The node stays only if something needs the size."""
        node = self._node(
            "call_function", control.measure, (self.read(value), self.sizes.name_of(number)), {}, None
        )
        node.meta |= {"symbol": number.node._expr, "is_barrier": False}
        return node

    def blank(self, shape: Sequence[Any], dtype: torch.dtype, strides: Any = None, offset: Any = 0) -> Tensor:
        """A fake tensor that stands for nothing yet."""
        with no_dispatch():
            meta = torch.empty_strided(shape, strides or dense_strides(shape), dtype=dtype, device="meta")
            if not isinstance(offset, int) or offset:
                meta = meta.as_strided(shape, meta.stride(), offset)
        return FakeTensor(self.fake_mode, meta, _CPU)

    def blank_like(self, tensor: Tensor) -> Tensor:
        return self.blank(tensor.shape, tensor.dtype, tensor.stride(), tensor.storage_offset())

    def bind(self, tensor: Tensor, node: fx.Node) -> Tensor:
        """Makes `tensor` the base of a new storage that holds `node`."""
        self._values[id(tensor)] = Value(tensor, node, Storage(region=self.region))
        return tensor

    def bind_view(self, tensor: Tensor, source: Tensor, op: Any, args: tuple[Any, ...]) -> Tensor:
        parent = self.value(source)
        node = self._view_node(tensor, parent, op, args)
        storage = parent.storage
        view = Value(tensor, node, storage, storage.version, parent, op, args, parent.layout_known)
        self._values[id(tensor)] = view
        return tensor

    def rebind(self, tensor: Tensor, other: Tensor) -> None:
        """Makes `tensor` stand for what `other` does, before its shape is changed in place to match."""
        old = self.value(tensor)
        old.tensor = self.blank_like(tensor)
        self._values[id(old.tensor)] = old
        self._values[id(tensor)] = self.value(other)

    def value(self, tensor: Tensor) -> Value:
        return self._values[id(tensor)]

    def placeholder(self, name: str, value: Any) -> fx.Node:
        """Adds a placeholder, after the others, for a tensor or an integer."""
        with self.graph.inserting_before(first_call(self.graph)):
            node = self._node("placeholder", name, (), {}, value)
        node.target = node.name
        if isinstance(value, Tensor):
            self.value(self.bind(value, node)).storage.region = self.region.lineage()[-1]
        return node

    def literal(self, real: Tensor) -> Tensor:
        """The traced tensor for a real one."""
        if id(real) not in self._literals:
            name = f"_constant{len(self.constants)}"
            self.constants[name] = real
            tensor = self.blank(real.shape, real.dtype, real.stride())
            self.bind(tensor, self._node("get_attr", name, (), {}, tensor))
            self.value(tensor).storage.constant = real
            self._literals[id(real)] = (real, tensor)
        return self._literals[id(real)][1]

    def read(self, tensor: Tensor) -> fx.Node:
        return self._read(self.value(tensor))

    def _read(self, value: Value) -> fx.Node:
        if value.parent is not None and value.version != value.storage.version:
            value.node = self._view_node(value.tensor, value.parent, value.op, value.args)
            value.version = value.storage.version
        return value.node

    def _view_node(self, tensor: Tensor, parent: Value, op: Any, args: tuple[Any, ...]) -> fx.Node:
        source = self._read(parent)
        if op is aten.alias.default:
            return source
        return self._node("call_function", op, (source, *self._operands(args)), {}, tensor)

    def write(self, target: Tensor, new: Tensor) -> None:
        """Stores `new`, which has the type of `target`. Call it with the tracer active."""
        value = self.value(target)
        if value.storage.frozen:
            raise Refusal("it writes to memory that a view of a complex tensor shares")
        if value.storage.region is not self.region:
            raise Refusal(
                "a branch or a loop writes to a tensor that it did not make; return a new one instead"
            )
        while value.parent is not None:
            new = write_through(value.op, value.args, value.parent.tensor, new)
            value = value.parent
        value.node = self.read(new)
        value.storage.version += 1
        value.storage.constant = None

    def record(
        self, op: Any, args: Any, kwargs: Any, result: Any, unsupported: str | None = None, **meta: Any
    ) -> Any:
        """Adds a call whose `result`, one fake tensor or several, is new memory."""
        operands = {name: self._operands(value) for name, value in kwargs.items()}
        node = self._node("call_function", op, self._operands(tuple(args)), operands, result)
        node.meta |= meta
        if unsupported is not None:
            node.meta["unsupported"] = unsupported
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif isinstance(result, tuple | list):
            for index, part in enumerate(result):
                if isinstance(part, Tensor):
                    self.bind(part, self._node("call_function", operator.getitem, (node, index), {}, part))
        return result

    def _operands(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.read(value)
        if isinstance(value, list | tuple):
            items = [self._operands(item) for item in value]
            return items if isinstance(value, list | torch.Size) else tuple(items)
        if isinstance(value, SYMBOLIC_TYPES):
            key = (type(value), value.node._expr)
            if key not in self._scalars:
                op = REAL if isinstance(value, torch.SymFloat) else SIZE
                self._scalars[key] = self._node("call_function", op, (), {}, None)
                self._scalars[key].meta["scalar"] = value
            return self._scalars[key]
        return value

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta |= {"fxkiln": self.origin, "region": self.region}
        if isinstance(result, Tensor):
            node.meta["results"] = (result.dtype, result.shape)
        elif isinstance(result, tuple | list):
            node.meta["results"] = [(part.dtype, part.shape) for part in result if isinstance(part, Tensor)]
        return node

    def finish(self, results: Sequence[fx.Node]) -> None:
        """Returns `results`, drops dead nodes, and writes every symbolic size as text."""
        self.graph.output(tuple(results)).meta["fxkiln"] = self.origin
        self._drop_dead_nodes()
        for node in list(self.graph.nodes):
            try:
                self._settle(node)
            except InexpressibleError as error:
                for blamed in list(node.users) if node.target in (SIZE, REAL) else [node]:
                    blamed.meta.setdefault("unsupported", _explain(str(error)))
        outline_bodies(self.graph)

    def _drop_dead_nodes(self) -> None:
        effects = {node for node in self.graph.nodes if _has_effect(node)}
        for region in (region for node in effects for region in node.meta["region"].lineage()):
            region.has_guards = True
        for node in reversed(self.graph.nodes):
            if node.target is control.measure:
                is_needed = node.meta["symbol"] in self.data_sizes and "is_repeat" not in node.meta
                if is_needed := is_needed or (node.meta["is_barrier"] and _is_wanted(node)):
                    self.data_sizes.add(node.meta["symbol"])
            else:
                is_needed = node in effects or any(each.has_guards for each in node.meta.get("regions", ()))
            if node.op in ("call_function", "get_attr") and not node.users and not is_needed:
                self.graph.erase_node(node)
            elif self.sizes.env.real_tensor_prop_unbacked_vals:
                self.data_sizes |= _data_symbols(node)

    def _settle(self, node: fx.Node) -> None:
        if (scalar := node.meta.pop("scalar", None)) is not None:
            if not scalar.node.expr.is_number:
                node.args = (str(self.sizes.text(scalar)),)
                return
            number = scalar.node.pytype(scalar.node.expr)
            for user in list(node.users):
                user.args, user.kwargs = fx.map_arg(
                    (user.args, user.kwargs), lambda operand: number if operand is node else operand
                )
            self.graph.erase_node(node)
        elif (results := node.meta.pop("results", None)) is not None:
            parts = results if isinstance(results, list) else [results]
            for dtype, _ in parts:
                if dtype not in DTYPE_NAMES:
                    node.meta.setdefault("unsupported", f"{dtype} is not supported")
            types = tuple(self.tensor_type(dtype, shape) for dtype, shape in parts)
            node.meta["type"] = types if isinstance(results, list) else types[0]

    def tensor_type(self, dtype: torch.dtype, shape: Sequence[Any]) -> TensorType:
        return TensorType(dtype_name(dtype), tuple(self.sizes.text(size) for size in shape))


def first_call(graph: fx.Graph) -> fx.Node:
    """Where the placeholders of `graph` end."""
    last = graph._root.prev
    if last.op in ("placeholder", "root"):
        return graph._root
    return next(node for node in graph.nodes if node.op != "placeholder")


def _data_symbols(node: fx.Node) -> set[Any]:
    results = node.meta.get("results", [])
    values = [size for _, shape in (results if isinstance(results, list) else [results]) for size in shape]
    symbolic = [each for each in (*values, node.meta.get("scalar")) if isinstance(each, SYMBOLIC_TYPES)]
    return {*free_unbacked_symbols([each.node.expr for each in symbolic]), *node.meta.get("defines", ())}


def _is_wanted(node: fx.Node) -> bool:
    return not any(region.is_abandoned for region in node.meta["region"].lineage())


def _has_effect(node: fx.Node) -> bool:
    if node.op != "call_function" or not _is_wanted(node):
        return False
    if node.target is aten._assert_async.msg:
        return True
    schema = getattr(node.target, "_schema", None)
    return "unsupported" in node.meta and schema is not None and (schema.is_mutable or not schema.returns)


def _explain(expression: str) -> str:
    if expression.startswith(("u", "zu")):
        return "a size or scalar operand depends on tensor values"
    return f"the size expression {expression} cannot be computed at run time"
