"""The back end for CUDA and Vulkan."""

from dataclasses import dataclass

from ..._errors import UnsupportedOp, UnsupportedOpError
from ..codegen.backend import Kernel, Site
from ..loops.expr import Expr
from ..loops.nodes import Attention, Check, Contraction, Map, Node, Rows, Scan, Scatter
from ..loops.program import Program
from .algorithms import pack_weights, restated
from .attention import generate_attention
from .cuda import CudaEmitter
from .device import Device, Refusal
from .elementwise import generate_check, generate_map
from .emitter import GpuEmitter
from .engines import Engine, MmaEngine
from .matmul import generate_matmul
from .rows import generate_rows
from .scan import generate_scan
from .scatter import generate_scatter
from .stand_in import StandInEmitter
from .vulkan import VulkanEmitter


@dataclass(frozen=True)
class GpuBackend:
    gpu: Device
    tf32: bool = False

    @property
    def device(self) -> str:
        return self.gpu.api

    @property
    def parallelism(self) -> int:
        return 2 * self.gpu.processors

    def choose_algorithms(self, program: Program) -> None:
        program.nodes = [new for node in program.nodes for new in restated(node, self.gpu, self.tf32)]

    def prepare_operands(self, program: Program) -> None:
        packed: dict[Expr, Expr] = {}
        nodes = []
        for node in program.nodes:
            if isinstance(node, Contraction):
                nodes += pack_weights(node, self.gpu, self.tf32, packed)
            nodes.append(node)
        program.nodes = nodes

    def generate(self, node: Node, site: Site) -> Kernel:
        vulkan = StandInEmitter if self.gpu.tensor_cores else VulkanEmitter
        g = (CudaEmitter if self.gpu.api == "cuda" else vulkan)(
            self.gpu, site.status if node.in_place else None
        )
        try:
            return g.kernel(self._emit(g, node, site))
        except Refusal as refusal:
            ops = [UnsupportedOp(op.op, op.location, str(refusal)) for op in node.origins[:1]]
            raise UnsupportedOpError(ops or [UnsupportedOp("a copy", "a result", str(refusal))]) from None

    def _emit(self, g: GpuEmitter, node: Node, site: Site) -> str:
        """Returns the kind of the kernel."""
        match node:
            case Contraction():
                return _named(
                    "matmul" if len(node.k) == 1 else "convolution", generate_matmul(g, node, self.tf32)
                )
            case Attention():
                return _named("attention", generate_attention(g, node))
            case Map():
                generate_map(g, node)
            case Check():
                generate_check(g, node, site)
            case Rows():
                generate_rows(g, node)
            case Scan():
                generate_scan(g, node)
            case Scatter():
                generate_scatter(g, node)
            case _:
                raise NotImplementedError(f"no GPU kernel for {type(node).__name__}")
        return type(node).__name__.lower()


def _named(kind: str, engine: Engine) -> str:
    return f"{kind}_mma" if isinstance(engine, MmaEngine) else kind
