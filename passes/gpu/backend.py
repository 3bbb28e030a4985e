"""The back end for CUDA and Vulkan."""

from dataclasses import dataclass

from ..._base.errors import UnsupportedOp, UnsupportedOpError
from ..codegen.backend import Kernel, Site
from ..loops.nodes import Attention, Check, Contraction, Map, Node, Rows, Scan, Scatter
from .attention import generate_attention
from .cuda import CudaEmitter
from .device import Device, Refusal
from .elementwise import generate_check, generate_map
from .emitter import GpuEmitter
from .engines import Engine, MmaEngine
from .groups import Group
from .matmul import generate_matmuls
from .patches import generate_patches
from .rows import generate_rows
from .scan import generate_scan
from .scatter import generate_scatter
from .vulkan import VulkanEmitter
from .windows import Windowed


@dataclass(frozen=True)
class GpuBackend:
    gpu: Device
    tf32: bool = False
    products_pad = True
    claim_words = 0

    @property
    def device(self) -> str:
        return self.gpu.api

    @property
    def parallelism(self) -> int:
        return 2 * self.gpu.processors

    def generate(self, node: Node, site: Site) -> Kernel:
        members = node.members if isinstance(node, Group) else [node]
        emitter = CudaEmitter if self.gpu.api == "cuda" else VulkanEmitter
        g = emitter(self.gpu, site.status if node.in_place else None, is_group=len(members) > 1)
        try:
            return g.kernel(self._emit(g, members, site))
        except Refusal as refusal:
            ops = [UnsupportedOp(op.op, op.location, str(refusal)) for op in node.origins[:1]]
            raise UnsupportedOpError(ops or [UnsupportedOp("a copy", "a result", str(refusal))]) from None

    def _emit(self, g: GpuEmitter, members: list[Node], site: Site) -> str:
        """Returns the kind of the kernel. The members are of one type."""
        if isinstance(first := members[0], Windowed):
            return _named("convolution", generate_patches(g, first))
        if products := [node for node in members if isinstance(node, Contraction)]:
            kind = "convolution" if any(len(node.k) > 1 for node in products) else "matmul"
            return _named(kind, generate_matmuls(g, products, self.tf32))
        for node in members:
            match node:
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
        return "elementwise" if isinstance(members[0], Map) else type(members[0]).__name__.lower()


def _named(kind: str, engine: Engine) -> str:
    return f"{kind}_mma" if isinstance(engine, MmaEngine) else kind
