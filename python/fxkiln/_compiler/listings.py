"""A module as lines of text, each with the node of the source that it came from."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.compiler.ir import Module


@dataclass(frozen=True)
class Listing:
    """`nodes` has a name for each line, counted from 0, that holds a torch operation on tensors."""

    stage: str
    text: str
    nodes: dict[int, str]


def listing(stage: str, module: "Module") -> Listing:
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
