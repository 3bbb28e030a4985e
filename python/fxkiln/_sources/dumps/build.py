"""From a parsed program, the user's weights and shapes to a Graph."""

import operator
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..._base.dtypes import FLOATS
from ..._base.errors import ReadError, UnsupportedOpError
from ..._base.signature import Size, Symbol, TensorType
from ..._base.sizes import solvable, symbols_in
from ..._decompose.build import TraceError, build_graph
from ..._decompose.symbols import example_value
from ..._graph.graph import Graph
from ..._graph.specs import ConstantSpec, InputSpec, IntSpec, TensorSpec, WeightSpec, dtype_name
from .annotations import check_shape, opaque_size
from .assemble import assemble, check_operations
from .inference.engine import complete_types
from .inference.schemas import take_size_lists_from_annotations
from .inline import inline
from .layers import assumed_options, build_layer
from .overrides import apply_layers, apply_shapes, apply_weights, number_reads, sizes_of
from .program import Attribute, Fixed, Integer, Shaped, SourceProgram, abridged, refs
from .sizes import value_at
from .weights import Weights

# Paths become attribute names in generated code and keys in the weights file.
_PATH = re.compile(r"[\w:/@+$-]++(?:\.[\w:/@+$-]++)*+", re.ASCII)
_LARGEST_LITERAL = 4096
_LARGEST_EXTENT = 2**56


def build(program: SourceProgram, source: str, weights: Weights, shapes: Mapping[str, Any]) -> Graph:
    program = inline(program)
    check_operations(program, source)
    shapes = apply_layers(program, shapes)
    _declare_attributes(program)
    layers = _build_layers(program)
    apply_shapes(program, shapes)
    values = apply_weights(program, weights)
    take_size_lists_from_annotations(program)
    _check_sizes(program)
    assumed = complete_types(program, layers)
    _settle_symbols(program)
    _check_layouts(program)

    root, specs = _Holder(), []
    for path, layer in layers.items():
        root.place(path, layer)
    for name, attribute in program.attributes.items():
        assert attribute.type is not None and attribute.type.dtype is not None
        if (
            attribute.is_constant
            and name not in weights.names
            and attribute.value.numel() <= _LARGEST_LITERAL
        ):
            root.place(name, attribute.value.contiguous())
            values.discard(name)
        else:
            specs.append(
                WeightSpec(name, TensorType(attribute.type.dtype, attribute.type.shape), attribute.aliases)
            )
    try:
        return build_graph(
            assemble(program, source, root),
            [_input_spec(parameter.name, parameter.type) for parameter in program.parameters],
            weights=specs,
            values=values,
            symbols=list(program.symbols.values()),
            autocast=torch.float16 if program.autocast else None,
            source=source,
            assumptions=program.assumptions,
            notes=program.notes,
            is_bounded=True,
        )
    except UnsupportedOpError as error:
        if floats := _floats_in_the_way(program, error):
            advice = f"fix the value of {abridged(floats)}, as in --shape {floats[0]}=2.0"
            raise UnsupportedOpError(error.ops, advice) from error
        raise
    except TraceError as error:
        assumed = _feeding(program, error.origin.node, assumed)
        if not assumed:
            raise
        raise ReadError(
            f"the dump does not give the shape of {abridged(assumed, 6)}, and what was assumed "
            f"does not fit ({error.reason}). Supply it with "
            f"--shape {assumed[0]}=SIZESxDTYPE, or with --weights",
            line=error.line,
        ) from error


def _floats_in_the_way(program: SourceProgram, error: UnsupportedOpError) -> list[str]:
    """The inputs of rank 0 whose real numbers are operands of a call that needed to know them."""
    reads = {
        read.name: parameter.name
        for read in number_reads(program)
        if (parameter := program.parameter(read.args[0].name))
        and isinstance(parameter.type, Shaped)
        and parameter.type.dtype in FLOATS
    }
    places = "\n".join(op.location for op in error.ops if "tensor values" in op.reason)
    refused = (statement for statement in program.statements if f"(node {statement.name})" in places)
    operands = (ref.name for statement in refused for ref in refs((statement.args, statement.kwargs)))
    return list(dict.fromkeys(reads[name] for name in operands if name in reads))


def _feeding(program: SourceProgram, node: str, assumed: list[str]) -> list[str]:
    """Those of `assumed` that `node` depends on: the inputs first, since sizes spread from them."""
    needed, read = {node}, set()
    for statement in reversed(program.statements):
        if statement.name in needed:
            needed.update(ref.name for ref in refs((statement.args, statement.kwargs)))
            read.add(statement.target)
    inputs = [name for name in assumed if program.parameter(name) and name in needed]
    return inputs + [name for name in assumed if name in read]


class _Holder(torch.nn.Module):
    def place(self, path: str, value: Any) -> None:
        *parents, name = path.split(".")
        owner: Any = self
        for parent in parents:
            owner = owner._modules.setdefault(parent, torch.nn.Module())
        (owner._modules if isinstance(value, torch.nn.Module) else owner._buffers)[name] = value


def _declare_attributes(program: SourceProgram) -> None:
    read: dict[str, Attribute] = {}
    for statement in program.statements:
        if statement.kind not in ("get_attr", "call_module") or statement.target in program.children:
            continue
        parts = statement.target.split(".")
        if not _PATH.fullmatch(statement.target) or any(
            part.startswith("__") and part.endswith("__") for part in parts
        ):
            raise ReadError(
                f"{statement.target[:80]!r} is not the name of a weight or submodule", line=statement.line
            )
        if statement.kind == "get_attr":
            attribute = read.setdefault(
                statement.target, program.attributes.get(statement.target) or Attribute(statement.line)
            )
            if attribute.type is None and isinstance(statement.type, Shaped):
                attribute.type = statement.type
    program.attributes = read
    for child in program.children.values():
        for statement in child.statements:
            if statement.kind in ("get_attr", "call_module") and statement.target not in child.children:
                raise ReadError(
                    "the body of a branch or a loop may use only its operands, not attributes",
                    line=statement.line,
                )
        _declare_attributes(child)


def _build_layers(program: SourceProgram) -> dict[str, torch.nn.Module]:
    calls = {s.target: s.line for s in reversed(program.statements) if s.kind == "call_module"}
    undefined = [
        path
        for path in reversed(calls)
        if path not in program.layers or program.layers[path].text == "Module()"
    ]
    if undefined:
        raise ReadError(
            f"the dump calls submodules that it does not define: {abridged(undefined, 20)}. "
            f"Describe each, as in --shape '{undefined[0]}=Linear(64, 128)', "
            "or dump print(gm), which includes the module tree",
            line=calls[undefined[0]],
        )
    layers = {path: build_layer(path, program.layers[path]) for path in reversed(calls)}
    program.assumptions += assumed_options(program.layers, layers)
    for path, layer in layers.items():
        layer.train(bool(program.training))
        for name, tensor in layer.state_dict().items():
            declared = Shaped(dtype_name(tensor.dtype), tuple(tensor.shape))
            program.attributes[f"{path}.{name}"] = Attribute(calls[path], declared, is_of_layer=True)
    modal = [
        path
        for path, layer in layers.items()
        if re.search("Dropout|BatchNorm|InstanceNorm|RReLU", type(layer).__name__)
        or (isinstance(layer, torch.nn.RNNBase) and layer.dropout > 0)
    ]
    if modal and program.training is None:
        program.assumptions.append(f"{abridged(modal)} run in eval mode; --shape training=True overrides it")
    return layers


def _check_sizes(program: SourceProgram) -> None:
    typed: list[tuple[str, Any]] = [(item.name, item) for item in (*program.parameters, *program.statements)]  # type: ignore[attr-defined]
    for name, holder in (*typed, *program.attributes.items()):
        if isinstance(holder.type, Shaped):
            check_shape(name, holder.type.shape, holder.line)
    for name, attribute in program.attributes.items():
        if any(isinstance(size, str) for size in sizes_of(attribute.type)):
            raise ReadError(
                f"the weight {name} has no fixed size: give one with --shape", line=attribute.line
            )


def _settle_symbols(program: SourceProgram) -> None:
    """Names each integer input, and makes every symbol one that a call's arguments determine."""
    taken = {name for p in program.parameters for size in sizes_of(p.type) for name in symbols_in(size)}
    for parameter in program.parameters:
        declared = parameter.type
        if not isinstance(declared, Integer):
            continue
        if declared.value is None:
            name = parameter.name + "_value" * (parameter.name in taken)
            declared = parameter.type = replace(declared, value=name)
        if declared.example is not None and str(declared.value).isidentifier():
            if declared.example < 0:
                parameter.type = Integer(declared.example)
                continue
            example = declared.example if declared.example > 1 else None
            program.symbols[str(declared.value)] = Symbol(
                str(declared.value), min(declared.example, 1), None, example
            )
    declared_sizes = [size for p in program.parameters for size in sizes_of(p.type)]
    determined = {name for _, name in solvable(declared_sizes, known=())}

    def settled(size: Size) -> Size:
        return size if determined.issuperset(symbols_in(size)) else opaque_size(f"[{size}]")

    for parameter in program.parameters:
        declared = parameter.type
        if isinstance(declared, Integer) and declared.value is not None:
            parameter.type = Integer(settled(declared.value))
        elif isinstance(declared, Shaped):
            is_known = all(settled(stride) == stride for stride in declared.strides or ())
            strides = declared.strides if is_known else None
            parameter.type = replace(declared, shape=tuple(map(settled, declared.shape)), strides=strides)


def _check_layouts(program: SourceProgram) -> None:
    """Refuses inputs that no tensor can have, at the sizes that the graph is traced with."""
    for parameter in program.parameters:
        if not isinstance(declared := parameter.type, Shaped):
            continue
        sizes = declared.shape + (declared.strides or ())
        names = {name for size in sizes for name in symbols_in(size)}
        examples = {name: example_value(program.symbols.get(name) or Symbol(name)) for name in names}
        values = [value_at(size, examples) for size in sizes]
        known = tuple(-1 if value is None else value for value in values)
        shape, strides = known[: len(declared.shape)], known[len(declared.shape) :]
        check_shape(parameter.name, shape, parameter.line)
        extent = declared.storage_offset + sum(map(operator.mul, shape, strides))
        is_complete = declared.strides is None or len(strides) == len(shape)
        if not is_complete or min(strides, default=0) < 0 or extent > _LARGEST_EXTENT:
            raise ReadError(f"no tensor has the strides that {parameter.name} has", line=parameter.line)


def _input_spec(name: str, declared: Any) -> InputSpec:
    if isinstance(declared, Fixed):
        return ConstantSpec(name, declared.value)
    if isinstance(declared, Integer):
        assert declared.value is not None
        return IntSpec(name, declared.value)
    return TensorSpec(
        name, TensorType(declared.dtype, declared.shape), declared.strides, declared.storage_offset
    )
