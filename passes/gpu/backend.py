"""The back end for CUDA and Vulkan."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..._base.errors import UnsupportedOp, UnsupportedOpError
from ..codegen.backend import Kernel, Site
from ..loops.nodes import Node, Plan
from .cooperative.emitter import CooperativeEmitter
from .cuda import CudaEmitter
from .device import Device, Refusal
from .groups import Group
from .kernels import engine_suffix, generator_for
from .vulkan import VulkanEmitter


@dataclass(frozen=True)
class GpuBackend:
    gpu: Device
    tf32: bool = False
    declared_as: str = ""  # The attribute for a device that IREE's flags cannot name.
    atomic_updates: bool = True
    products_pad = True
    slides_windows = False
    claim_words = 0

    @property
    def device(self) -> str:
        return self.gpu.api

    @property
    def device_attribute(self) -> str:
        return self.declared_as or f'#hal.device.alias<"{self.device}">'

    @property
    def parallelism(self) -> int:
        return 2 * self.gpu.processors

    def candidates(self, node: Node) -> Iterator[Plan]:
        with _refusing(node):
            planner = generator_for(node, self.gpu, self.tf32, Site()).planner
            plans = planner.candidates()
            if (best := next(plans, None)) is None:
                reasons = map(planner.objection_to, planner.proposals())
                raise Refusal(next(reasons, "no tile fits in the target's shared memory"))
        return itertools.chain([best], plans)

    def check_plan(self, node: Node) -> None:
        generator_for(node, self.gpu, self.tf32, Site()).planner.accepted(node.plan)

    def generate(self, node: Node, site: Site) -> Kernel:
        on_vulkan = CooperativeEmitter if engine_suffix(node.plan) == "_coop" else VulkanEmitter
        emitter = CudaEmitter if self.gpu.api == "cuda" else on_vulkan
        g = emitter(self.gpu, site.status if node.in_place else None, is_group=isinstance(node, Group))
        with _refusing(node):
            generator = generator_for(node, self.gpu, self.tf32, site)
            generator.run(g, node.plan)
            return g.kernel(generator.kind + engine_suffix(node.plan))

    def is_worth_chaining(self, node: Node) -> bool:
        return False

    def generate_chain(self, nodes: object) -> None:
        """Workgroups cannot wait for each other."""

    def generate_steps(self, nodes: object, step: object, flag: object) -> None:
        """Workgroups cannot wait for each other."""


@contextmanager
def _refusing(node: Node) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        ops = [UnsupportedOp(op.op, op.location, str(refusal)) for op in node.origins[:1]]
        raise UnsupportedOpError(ops or [UnsupportedOp("a copy", "a result", str(refusal))]) from None
