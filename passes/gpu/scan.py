"""Running sums and products. A team of threads divides each line into stretches, and passes over it twice."""

from collections.abc import Iterator

from ..codegen.planner import Planner
from ..codegen.writer import Value
from ..loops.expr import Rewriter, guarded, nonneg, select
from ..loops.index import Index, ceil_div
from ..loops.nodes import Scan, identity
from ..schedule.layout import main_addresses
from .device import Device
from .emitter import GpuEmitter, power_of_two
from .exchange import publish, published
from .planner import unless_it_fits
from .plans import GpuScanPlan
from .walk import walk_of

_THREADS = 256
_SHORTEST_STRETCH = 8


class ScanPlanner(Planner[GpuScanPlan]):
    plan_type = GpuScanPlan

    def __init__(self, node: Scan, device: Device) -> None:
        self.node, self._device, store = node, device, node.store
        others = [loop for loop in node.variables if loop != node.axis]
        self.lines = walk_of(
            others, [*node.exprs, store.target], [store.address, *main_addresses(node.loads)]
        )

    def proposals(self) -> Iterator[GpuScanPlan]:
        idle = self._device.processors * 1024 // max(self.lines.steps.example, 1)
        best = min(power_of_two(min(idle, self.node.axis.extent.example // _SHORTEST_STRETCH)), _THREADS)
        for team in (best, max(best // 2, 1), min(best * 2, _THREADS)):
            yield GpuScanPlan(
                team=team, lines=min(_THREADS // team, max(power_of_two(self.lines.steps), 32 // team))
            )

    def objections(self, plan: GpuScanPlan) -> Iterator[str]:
        return unless_it_fits(self._device, plan.team * plan.lines)


def generate_scan(g: GpuEmitter, planner: ScanPlanner, plan: GpuScanPlan) -> None:
    node, lines, team, side_by_side = planner.node, planner.lines, plan.team, plan.lines
    store, length = lines.arranged.store(node.store), node.axis.extent
    stretch, neutral = ceil_div(length, team), identity(node.reduction, store.value.dtype)
    with g.workgroups(ceil_div(lines.steps, side_by_side), team * side_by_side) as workgroup:
        member, neighbour = g.thread // side_by_side, g.thread % side_by_side
        line, is_line = g.clamped(workgroup * side_by_side + neighbour, lines.steps)

        def sweep(start: Value, writes: bool) -> Value:
            step = g.variable("step", stretch)

            def body(carried: list[Value]) -> list[Value]:
                position: Index = member * stretch + step.index
                inside = nonneg(length - 1 - position)
                here = store.rewritten(Rewriter(lines.at(line) | {node.axis: position}))
                total = g.combine(node.reduction, carried[0], g.value(guarded(inside, here.value, neutral)))
                if writes:
                    with g.where(inside & is_line):
                        g.store(here.buffer, here.address, total)
                return [total]

            return g.fold(step, [start], body)[0]

        before = g.value(neutral)
        if team > 1:
            board, other = publish(g, [sweep(before, writes=False)]), g.variable("other", team)

            def gather(carried: list[Value]) -> list[Value]:
                theirs = published(g, board, other.index * side_by_side + neighbour, neutral.dtype)
                earlier = select(nonneg(member - 1 - other.index), g.wrap(theirs), neutral)
                return [g.combine(node.reduction, carried[0], g.value(earlier))]

            (before,) = g.fold(other, [before], gather)
        sweep(before, writes=True)
