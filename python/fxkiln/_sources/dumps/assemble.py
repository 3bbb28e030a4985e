"""Builds the FX graph of a program, with each node's origin, from allowed operations only."""

from typing import Any

import torch
import torch._higher_order_ops.flex_attention
from torch import fx

from ..._base.errors import UnsupportedOp, UnsupportedOpError
from ..._graph.specs import DTYPES, Origin
from . import targets
from .inline import CONTROL_FLOW, higher_order_name
from .operations import NotAllowed, check_arguments, operation
from .program import Shaped, SourceProgram, Statement, map_refs

_OWN_LIBRARIES = ("torch.ops.aten.", "torch.ops.prims.")
_KEEP_GRAPHS = {
    f"torch.ops.higher_order.{name}": getattr(torch.ops.higher_order, name)
    for name in (*CONTROL_FLOW, "flex_attention")
}


def check_operations(program: SourceProgram, source: str) -> None:
    """Refuses the graph, naming each operation in it that is not PyTorch's own."""
    refused: dict[str, UnsupportedOp] = {}
    pending = [program]
    while pending:
        current = pending.pop()
        pending += current.children.values()
        for statement in current.statements:
            if reason := _refusal(statement):
                name = _printable(statement.target.removeprefix("torch.ops."))
                refused.setdefault(name, UnsupportedOp(name, str(_origin(statement, source)), reason))
    if refused:
        raise UnsupportedOpError(list(refused.values()))


def assemble(program: SourceProgram, source: str, root: torch.nn.Module) -> fx.Graph:
    """`root` holds the layers and literals that the program names, and gains its branches."""
    graph = fx.Graph()
    nodes: dict[str, fx.Node] = {}
    for name, child in program.children.items():
        holder = torch.nn.Module()
        root.add_module(name, fx.GraphModule(holder, assemble(child, source, holder)))
    for parameter in program.parameters:
        node = nodes[parameter.name] = graph.create_node(
            "placeholder", f"input_{len(nodes)}", name=parameter.name
        )
        node.meta["fxkiln"] = Origin(parameter.name, source, parameter.line)
    for statement in program.statements:
        check_arguments(statement)
        args, kwargs = map_refs((statement.args, statement.kwargs), lambda ref: nodes[ref.name])
        target: Any = statement.target
        if statement.kind == "call_function":
            target, args = (
                (_KEEP_GRAPHS[target], args) if target in _KEEP_GRAPHS else operation(statement, args)
            )
        node = nodes[statement.name] = graph.create_node(statement.kind, target, args, kwargs, statement.name)
        node.meta["fxkiln"] = _origin(statement, source)
        if isinstance(statement.type, Shaped) and statement.kind != "get_attr":
            node.meta["shape"] = statement.type.shape
            if statement.type.dtype in DTYPES:
                node.meta["dtype"] = DTYPES[statement.type.dtype]
    ending = Statement("output", "call_function", "", (program.result,), {}, program.result_line)
    check_arguments(ending)
    graph.output(map_refs(program.result, lambda ref: nodes[ref.name])).meta["fxkiln"] = _origin(
        ending, source
    )
    graph.owning_module = root  # type: ignore[assignment]
    return graph


def _refusal(statement: Statement) -> str | None:
    if statement.kind == "call_method":
        return None if targets.is_method(statement.target) else "it is not a tensor operation"
    if statement.kind != "call_function" or statement.target in _KEEP_GRAPHS:
        return None
    try:
        operation(statement, statement.args)
    except NotAllowed:
        if higher_order_name(statement.target):
            return "this higher-order operation is not supported"
        if statement.target.startswith("torch.ops.onnx."):
            return "it is ONNX; run torch-mlir-opt --convert-torch-onnx-to-torch on the module first"
        if statement.target.startswith("<function boolean_dispatch"):
            return "a table does not say which pooling function this is; print the graph or its code instead"
        if " (in " in statement.target:
            return "it comes from another library, and writes to its operands; compile the live model instead"
        if statement.target.startswith("torch.ops.") and not statement.target.startswith(_OWN_LIBRARIES):
            return (
                "it comes from another library, and the dump does not hold its definition; "
                "import that library and give it one with fxkiln.register_decomposition"
            )
        return "it is not one of the tensor operations that a dump may call"
    return None


def _origin(statement: Statement, source: str) -> Origin:
    return Origin(statement.name, source, statement.line, statement.model)


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, text[:200]))
