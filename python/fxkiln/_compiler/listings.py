"""A module as lines of text, each with the node of the source that it came from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler.ir import Module

    from ..passes.loops.program import Program


@dataclass(frozen=True)
class Listing:
    """`nodes` has a name for each line, counted from 0, of a torch operation on tensors or of a loop nest."""

    stage: str
    text: str
    nodes: dict[int, str]
    is_loops: bool = False


def listing(stage: str, code: "Module | list[Program]") -> Listing:
    return _of_loops(stage, code) if isinstance(code, list) else _of_mlir(stage, code)


def _of_loops(stage: str, programs: "list[Program]") -> Listing:
    from ..passes.loops.text.printer import lines_of

    lines = [line for program in programs for line in lines_of(program)]
    nodes = {number: node.origins[0].node for number, (_, node) in enumerate(lines) if node and node.origins}
    return Listing(stage, "\n".join(text for text, _ in lines), nodes, is_loops=True)


def _of_mlir(stage: str, module: "Module") -> Listing:
    from ..passes import torch_ir

    text = str(module.operation.get_asm(large_elements_limit=16))
    starts = (n for n, line in enumerate(text.split("\n")) if line.startswith("  func.func "))
    nodes = {}
    for function, start in zip(torch_ir.functions(module), starts, strict=False):
        # Operations of the torch dialect have no regions here, so each takes one line.
        for line, op in enumerate(torch_ir.body(function), start + 1):
            if any(map(torch_ir.is_tensor, op.results)):
                nodes[line] = torch_ir.source_op(op).node
    return Listing(stage, text, nodes)
