"""A 3x3 convolution of stride one, or the gradient of its filters -> products of transformed tiles.

The error grows to about 1e-5 of the largest result.
"""

from ...loops.domain import extents_of
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ...step import Decline
from .. import filter_gradient, winograd
from ..backend import CpuBackend
from ..pairs import wants_pairs
from .noise import NoiseReaders


def use_winograd(program: Program, backend: CpuBackend, log: Log) -> None:
    producers, readers = program.producers(), NoiseReaders(program.nodes)

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Contraction) or node.at_load:
            return None
        if extents_of(node.k[:-1]) == (3, 3) and readers.can_see(node):
            return Decline("a comparison, a root or the like would see its noise where the result is zero")
        forward = winograd.transform(node, producers, 1 + wants_pairs(node, backend.machine))
        if isinstance(forward, Replacement):
            return forward
        return filter_gradient.by_winograd(node, producers) or forward

    replace_nodes(program, log, rule)
    remove_dead_code(program)


PASS = LoopPass("winograd", use_winograd, optional=True)
