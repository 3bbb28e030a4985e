"""Puts small kernels that do not depend on each other into one launch, each on workgroups of its own.

A launch takes a GPU as long as a small kernel does, and one such kernel leaves most of it idle.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from ..codegen.limits import operand_budget
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.nodes import Check, Compound, Contraction, Map, Node, Rows
from ..loops.program import Program
from ..loops.quantised import QuantisedProduct
from .device import Device
from .hopper.matmul_plan import MOST_BUFFERS, takes_wgmma
from .narrow.operands import RoundedProduct
from .precision import multiplied_as

_MOST_MEMBERS = {Contraction: 3, QuantisedProduct: 3, RoundedProduct: 3, Rows: 4, Map: 12}
# Above these, a kernel fills the device alone, and would only lose by sharing a register budget.
_MOST_POINTS = {Contraction: 2**30, QuantisedProduct: 2**30, RoundedProduct: 2**30, Rows: 2**21, Map: 2**21}
# A kernel moves up by at most this many launches, since its result then takes memory for longer.
_REACH = 8
_ON_WGMMA = "wgmma"


@dataclass(eq=False)
class Group(Compound):
    """Its members do not depend on each other, and run side by side."""


def fills_device(node: Node) -> bool:
    return type(node) in _MOST_POINTS and volume(node.loops).example > _MOST_POINTS[type(node)]


def _family(node: Node, device: Device, tf32: bool) -> Hashable:
    """Nodes of one family can share a launch; None shares with nothing."""
    if node.at_load or node.plan is not None or type(node) not in _MOST_POINTS or fills_device(node):
        return None
    kind = multiplied_as([node.lhs, node.rhs], device, tf32) if isinstance(node, Contraction) else ""
    if isinstance(node, Contraction) and takes_wgmma(node, device):
        return _ON_WGMMA, node.in_place, kind
    return None if kind == "f64" else (type(node).__name__, node.in_place, kind)


@dataclass
class _Launch:
    family: Hashable
    members: list[Node]
    buffers: set[Buffer]

    def takes(self, family: Hashable, node: Node, buffers: set[Buffer], budget: int) -> bool:
        if family is None or family != self.family:
            return False
        if isinstance(family, tuple) and family[0] == _ON_WGMMA:
            budget = min(budget, MOST_BUFFERS)
        return len(self.members) < _MOST_MEMBERS[type(node)] and len(self.buffers | buffers) <= budget

    def node(self) -> Node:
        if len(self.members) == 1:
            return self.members[0]
        group = Group(self.members, in_place=self.members[0].in_place)
        for member in self.members:
            group.inherit(member)
        return group


def grouped(program: Program, device: Device, tf32: bool) -> list[Node]:
    nodes, budget = program.nodes, operand_budget(program, device.api)
    launches: list[_Launch] = []
    last_write: dict[Buffer, int] = {}
    last_use: dict[Buffer, int] = {}
    last_guard = -1
    for node in (node for node in nodes if not node.at_load):
        reads, writes = ({b.storage for b in each if b.role != "local"} for each in (node.reads, node.writes))
        waits = [*(last_write.get(b, -1) for b in reads), *(last_use.get(b, -1) for b in writes)]
        first = max(*waits, last_guard if node.in_place else -1, len(launches) - _REACH - 1, -1) + 1
        family, buffers = _family(node, device, tf32), reads | writes
        places = (n for n in range(first, len(launches)) if launches[n].takes(family, node, buffers, budget))
        if (place := next(places, len(launches))) == len(launches):
            launches.append(_Launch(family, [], set()))
        launches[place].members.append(node)
        launches[place].buffers |= buffers
        last_write |= dict.fromkeys(writes, place)
        last_use |= {buffer: max(place, last_use.get(buffer, -1)) for buffer in buffers}
        last_guard = place if isinstance(node, Check) else last_guard
    return [*(node for node in nodes if node.at_load), *(launch.node() for launch in launches)]
