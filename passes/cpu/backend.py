"""Chooses the generator for each node."""

from dataclasses import dataclass

from ..codegen.backend import Kernel, Site
from ..loops.nodes import Attention, Check, Map, Node, Rows, Scan, Scatter
from . import winograd
from .attention import emit_attention
from .elementwise import emit_map
from .emitter import CpuEmitter
from .machine import Machine
from .matmul import emit_matmul
from .matmul_plan import Blocked
from .rows import emit_rows
from .serial import emit_check, emit_scan, emit_scatter
from .sharing import CLAIM_WORDS


@dataclass(frozen=True)
class CpuBackend:
    machine: Machine
    device = "local"
    products_pad = False
    parallelism = 16
    claim_words = CLAIM_WORDS

    def generate(self, node: Node, site: Site) -> Kernel:
        e = CpuEmitter(self.machine, site)
        with e.kernel(node.in_place):
            kind = _emit(e, node)
        return e.finished(kind)


def _emit(e: CpuEmitter, node: Node) -> str:
    match node:
        case Map():
            emit_map(e, node.variables, node.stores, shared=True)
            return "elementwise"
        case Rows():
            emit_rows(e, node)
            return "rows"
        case Blocked():
            emit_matmul(e, node)
            return "convolution" if any(op.op == "aten.convolution" for op in node.origins) else "matmul"
        case Attention():
            emit_attention(e, node)
            return "attention"
        case winograd.OutputTransform():
            winograd.emit_output_transform(e, node)
            return "winograd"
        case Check():
            emit_check(e, node)
            return "guard"
        case Scatter():
            emit_scatter(e, node)
            return "scatter"
        case Scan():
            emit_scan(e, node)
            return "scan"
    raise TypeError(f"no CPU kernel for {type(node).__name__}")
