"""Graphs of primitives to the torch dialect, with torch-mlir's FxImporter."""

import contextlib
import io
import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch_mlir import ir
from torch_mlir.dialects import func as func_dialect
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.extras import fx_importer

from .._base.dtypes import TABLE
from .._base.errors import UnsupportedOpError
from .._base.signature import Size, TensorType, Weight
from .._graph import control
from .._graph.graph import Graph
from .._graph.nodes import REAL, SIZE, unsupported_ops_error
from .._graph.specs import DTYPE_NAMES, DTYPES, Origin
from .outline import Function, Outline

_LIST_ELEMENTS = {"int": "int", "Tensor": "vtensor", "Optional[Tensor]": "optional<vtensor>"}


def import_graphs(graphs: Mapping[str, Graph]) -> bytes:
    """MLIR bytecode with one public function per graph."""
    errors = [unsupported_ops_error(graph.module.graph) for graph in graphs.values()]
    if any(errors):
        raise UnsupportedOpError([op for error in errors if error for op in error.ops])
    context = ir.Context()
    context.enable_multithreading(False)
    torch_dialect.register_dialect(context)
    importer = fx_importer.FxImporter(context=context)
    with context, ir.Location.unknown():
        for name, graph in graphs.items():
            _import_function(importer, name, graph)
    bytecode = io.BytesIO()
    importer.module_op.write_bytecode(bytecode)
    return bytecode.getvalue()


def _is_dynamic(type_: TensorType) -> bool:
    return any(isinstance(size, str) for size in type_.shape)


def _sizes_attribute(sizes: Sequence[Size]) -> Any:
    return ir.StringAttr.get(", ".join(map(str, sizes)))


def _index_attribute(index: int) -> Any:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), index)


def _tensor_type(type_: TensorType) -> Any:
    shape = ",".join("?" if isinstance(size, str) else str(size) for size in type_.shape)
    return ir.Type.parse(f"!torch.vtensor<[{shape}],{TABLE[type_.dtype].mlir}>")


def _location(origin: Origin) -> Any:
    return ir.Location.name(origin.node, ir.Location.file(origin.file, origin.line, 0))


def _import_function(importer: Any, name: str, graph: Graph) -> None:
    signature = graph.signature
    inputs = [spec for spec in signature.inputs if spec.kind != "constant"]
    argument_types, argument_attributes = [], []
    for spec in inputs:
        if spec.type is None:
            argument_types.append(ir.Type.parse("!torch.int"))
            argument_attributes.append({"fxkiln.value": _sizes_attribute([spec.value])})
        else:
            argument_types.append(_tensor_type(spec.type))
            shape = {"fxkiln.shape": _sizes_attribute(spec.type.shape)}
            argument_attributes.append(shape if _is_dynamic(spec.type) else {})
    for weight in signature.weights:
        argument_types.append(_tensor_type(weight.type))
        argument_attributes.append({"fxkiln.weight": ir.StringAttr.get(weight.name)})

    result_attributes = [
        {}
        if output.alias is None
        else {"fxkiln.alias": _index_attribute(_argument_index(graph, output.alias))}
        for output in signature.outputs
        if output.kind == "tensor"
    ]
    mutated = [*(spec.mutated for spec in inputs), *(weight.mutated for weight in signature.weights)]
    result_attributes += [{"fxkiln.updates": _index_attribute(i)} for i, flag in enumerate(mutated) if flag]

    nodes = graph.module.graph
    placeholders = nodes.find_nodes(op="placeholder")
    results: Any = nodes.output_node().args[0]
    header = _Header(name, graph, importer)
    arguments = list(zip(placeholders, argument_types, argument_attributes, strict=True))
    if not any(map(control.is_control, nodes.nodes)):
        returned = zip((node.meta["type"] for node in results), result_attributes, strict=True)
        with header.opened(arguments, list(returned), [s.name for s in signature.symbols]) as body:
            body.import_nodes(
                placeholders, [n for n in nodes.nodes if n.op in ("get_attr", "call_function")], results
            )
        return

    weights = dict(zip(placeholders[len(inputs) :], signature.weights, strict=True))
    outline = Outline(nodes, list(weights), [node for node, weight in weights.items() if weight.mutated])
    aliases = [output.alias for output in signature.outputs if output.kind == "tensor"]
    updated = [node for node, flag in zip(placeholders, mutated, strict=True) if flag]
    tensors = [node for node, spec in zip(placeholders, inputs, strict=False) if spec.type is not None]
    fresh = [node for node, alias in zip(results, aliases, strict=False) if alias is None]
    main = outline.director(
        name, nodes, tensors, fresh, dict(zip(updated, results[len(aliases) :], strict=True))
    )
    for function in outline.functions[:-1]:
        _import_callee(_Header(function.name, graph, importer), function, outline, weights)
    given, made = dict(zip(tensors, main.arguments, strict=True)), iter(main.returned)
    main.returned = [
        next(made) if n is None else given[placeholders[_argument_index(graph, n)]] for n in aliases
    ]
    returned = zip((value.type for value in main.returned), result_attributes, strict=False)
    with header.opened(arguments[: len(inputs)], list(returned)) as body:
        body.import_steps([given.get(node) for node in placeholders[: len(inputs)]], main)


def _import_callee(
    header: "_Header", function: Function, outline: Outline, weights: Mapping[fx.Node, Weight]
) -> None:
    ending = header.graph.module.graph.output_node()
    arguments = [
        (ending, ir.Type.parse("!torch.int"), {"fxkiln.value": _sizes_attribute([s])}) for s in function.sizes
    ]
    for node in (*function.parameters, *function.weights):
        type_ = node.meta["type"]
        attributes = {"fxkiln.shape": _sizes_attribute(type_.shape)} if _is_dynamic(type_) else {}
        attributes |= {"fxkiln.weight": ir.StringAttr.get(weights[node].name)} if node in weights else {}
        arguments.append((node, _tensor_type(type_), attributes))
    sizes = [None] * len(function.sizes)
    if function.steps:
        with header.opened(arguments, [(value.type, {}) for value in function.returned]) as body:
            body.import_steps([*sizes, *function.arguments], function)
        return
    parameters = [*sizes, *function.parameters, *function.weights]
    returned: list[Any] = [(node.meta["type"], {}) for node in function.results]
    for old, new in function.updates.items():
        returned.append((new.meta["type"], {"fxkiln.updates": _index_attribute(parameters.index(old))}))
    with header.opened(arguments, returned, function.sizes, outline.source) as body:
        body.import_nodes(parameters, function.nodes, [*function.results, *function.updates.values()])


@dataclass(frozen=True)
class _Header:
    name: str
    graph: Graph
    importer: Any

    @contextlib.contextmanager
    def opened(
        self,
        arguments: Sequence[tuple[fx.Node, Any, Any]],
        results: Sequence[tuple[TensorType, Any]],
        symbols: Container[str] | None = None,
        source: Callable[[fx.Node], fx.Node] = lambda node: node,
    ) -> Iterator["_PrimitiveImporter"]:
        """An argument is where it comes from, its type and its attributes. By default it has all symbols."""
        importer, signature = self.importer, self.graph.signature
        types = [type_ for _, type_, _ in arguments], [_tensor_type(type_) for type_, _ in results]
        with ir.InsertionPoint(importer.module.body), ir.Location.file(self.graph.source, 0, 0):
            function = func_dialect.FuncOp(self.name, types)
        function.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for *_, each in arguments])
        function.result_attrs = ir.ArrayAttr.get([ir.DictAttr.get(each) for _, each in results])
        own = [s for s in (*signature.symbols, *signature.data_sizes) if symbols is None or s.name in symbols]
        function.attributes["fxkiln.symbols"] = ir.DictAttr.get(
            {s.name: ir.DenseI64ArrayAttr.get([s.minimum, s.example]) for s in own}
        )
        block = function.add_entry_block([_location(node.meta["fxkiln"]) for node, *_ in arguments])
        with ir.InsertionPoint(block):
            yield _PrimitiveImporter(
                self.graph.module, source, importer, importer.module.context, importer._cc, block
            )


def _argument_index(graph: Graph, position: int) -> int:
    return sum(spec.kind != "constant" for spec in graph.signature.inputs[:position])


class _PrimitiveImporter(fx_importer.GraphNodeImporter):
    """Takes types from the nodes' symbolic sizes, and makes each constant once."""

    def __init__(self, module: fx.GraphModule, source: Callable[[fx.Node], fx.Node], *args: Any) -> None:
        super().__init__(*args)
        self._module, self._source = module, source
        self._constants: dict[tuple[str, str], Any] = {}
        self._types: dict[TensorType, Any] = {}

    def resolve_node_value(self, node: fx.Node, result_index: int = 0) -> Any:
        return super().resolve_node_value(self._source(node), result_index)

    def import_nodes(
        self, parameters: Sequence[Any], nodes: Sequence[Any], results: Sequence[fx.Node]
    ) -> None:
        for node, argument in zip(parameters, self._b.arguments, strict=True):
            if node is not None:
                self.bind_node_value(node, argument)
        for node in nodes:
            with _location(node.meta["fxkiln"]) as location:
                if node.op == "get_attr":
                    self.bind_node_value(
                        node, self._literal(getattr(self._module, node.target), node.meta["type"])
                    )
                elif node.target is operator.getitem:
                    self.bind_node_value(node, self.resolve_node_value(*node.args))
                else:
                    self._import_call(location, node)
        with _location(self._module.graph.output_node().meta["fxkiln"]):
            func_dialect.ReturnOp([self.resolve_node_value(result) for result in results])

    def import_steps(self, parameters: Sequence[Any], director: Function) -> None:
        values = dict(zip(parameters, self._b.arguments, strict=True))
        for step in director.steps:
            attributes = {
                "name": ir.StringAttr.get(f"torch.fxkiln.{step.name}"),
                "functions": ir.ArrayAttr.get([ir.StringAttr.get(name) for name in step.functions]),
                "sizes": ir.ArrayAttr.get([_sizes_attribute([size]) for size in step.sizes]),
                "fxkiln.shapes": ir.ArrayAttr.get(
                    [_sizes_attribute(each.type.shape) for each in step.results]
                ),
            }
            types, operands = [self._type(each.type) for each in step.results], map(values.get, step.operands)
            location = _location(step.origin.meta["fxkiln"])
            operation = ir.Operation.create("torch.operator", types, list(operands), attributes, loc=location)
            values |= zip(step.results, operation.results, strict=True)
        func_dialect.ReturnOp([values[value] for value in director.returned])

    def _type(self, type_: TensorType) -> Any:
        if type_ not in self._types:
            self._types[type_] = _tensor_type(type_)
        return self._types[type_]

    def _import_call(self, location: Any, node: Any) -> None:
        schema = node.target._schema
        operands = []
        for index, parameter in enumerate(schema.arguments):
            given = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
            operands.append(
                self._operand(parameter.default_value if given is None else given, parameter.type)
            )
        types = node.meta.get("type", ())
        types = types if isinstance(types, tuple) else (types,)
        results = [self._type(type_) for type_ in types]
        if node.target in (SIZE, REAL):
            results = [self._cc.torch_int_type if node.target is SIZE else self._cc.torch_float_type]
        name = fx_importer._get_mlir_op_name_for_schema(schema)
        operation = fx_importer._emit_operation(name, results, operands, location)
        if any(map(_is_dynamic, types)):
            operation.attributes["fxkiln.shapes"] = ir.ArrayAttr.get(
                [_sizes_attribute(t.shape) for t in types]
            )
        for index, value in enumerate(operation.results):
            self.bind_node_value(node, value, index)

    def _operand(self, value: Any, expected: Any) -> Any:
        if isinstance(value, fx.Node):
            return self.resolve_node_value(value)
        if isinstance(expected, torch.OptionalType) and value is not None:
            expected = expected.getElementType()
        if isinstance(expected, torch.ListType) and not isinstance(value, list | tuple):
            value = [value]
        if isinstance(value, list | tuple) and any(isinstance(item, fx.Node) for item in value):
            return self._list(value, expected)
        key = (str(expected), repr(value))
        if key not in self._constants:
            is_list = isinstance(value, list | tuple)
            self._constants[key] = self._list(value, expected) if is_list else self._scalar(value, expected)
        return self._constants[key]

    def _list(self, items: Sequence[Any], expected: Any) -> Any:
        element = expected.getElementType()
        type_ = ir.Type.parse(f"!torch.list<{_LIST_ELEMENTS[str(element)]}>")
        operands = [self._operand(item, element) for item in items]
        return ir.Operation.create("torch.prim.ListConstruct", results=[type_], operands=operands).result

    def _scalar(self, value: Any, expected: Any) -> Any:
        if isinstance(value, torch.dtype):
            value = TABLE[DTYPE_NAMES[value]].scalar_type
        elif isinstance(expected, torch.FloatType):
            value = float(value)
        elif isinstance(expected, torch.BoolType):
            value = bool(value)
        elif isinstance(value, bool):
            value = int(value)
        elif isinstance(value, int) and value >= 2**63:
            value -= 2**64
        return self._import_literal(value)

    def _literal(self, tensor: Tensor, type_: TensorType) -> Any:
        shaped = ir.RankedTensorType.get(list(tensor.shape), ir.Type.parse(TABLE[type_.dtype].mlir))
        if DTYPES[type_.dtype] == torch.bool and tensor.numel():
            elements = [ir.BoolAttr.get(flag) for flag in tensor.flatten().tolist()]
            value = ir.DenseElementsAttr.get(elements, type=shaped)
        elif tensor.numel():
            data = tensor.resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
            value = ir.Attribute.parse(
                f'dense<"0x{data.view(torch.uint8).numpy().tobytes().hex()}"> : {shaped}'
            )
        else:
            value = ir.Attribute.parse(f"dense<> : {shaped}")
        attributes = {"value": value}
        return ir.Operation.create("torch.vtensor.literal", [self._type(type_)], attributes=attributes).result
