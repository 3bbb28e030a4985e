"""The back end for CPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..codegen.backend import Kernel, Site
from ..loops.buffer import Buffer
from ..loops.index import Symbol
from ..loops.nodes import Node, Plan
from .emitter import CpuEmitter
from .kernels import generator_for
from .machine import Machine
from .sharing import CLAIM_WORDS
from .steps import chain_kernel, is_short, steps_kernel


@dataclass(frozen=True)
class CpuBackend:
    machine: Machine
    atomic_updates: bool = True
    chain_kernels: bool = False
    device = "local"
    device_attribute = '#hal.device.alias<"local">'
    products_pad = False
    slides_windows = True
    parallelism = 16
    claim_words = CLAIM_WORDS

    def candidates(self, node: Node) -> Iterator[Plan]:
        return generator_for(node, self.machine).planner.candidates()

    def check_plan(self, node: Node) -> None:
        generator_for(node, self.machine).planner.accepted(node.plan)

    def generate(self, node: Node, site: Site) -> Kernel:
        generator, e = generator_for(node, self.machine), CpuEmitter(self.machine, site)
        with e.kernel(node.in_place):
            generator.run(e, node.plan)
        return e.finished(generator.kind)

    def is_worth_chaining(self, node: Node) -> bool:
        return self.chain_kernels and is_short(node, self.machine)

    def generate_chain(self, nodes: Sequence[tuple[Node, Site]]) -> Kernel | None:
        return chain_kernel(nodes, self.machine)

    def generate_steps(
        self, nodes: Sequence[tuple[Node, Site]], step: Symbol | None, flag: Buffer | None
    ) -> Kernel | None:
        return steps_kernel(nodes, step, flag, self.machine)
