"""Chooses how many threads take each row of a Rows kernel, and how many rows a workgroup has."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..codegen.planner import unless_among
from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, cast, slot
from ..loops.nodes import Rows, Stage
from ..schedule.layout import main_addresses
from .device import Device
from .emitter import power_of_two
from .planner import MemberPlanner, unless_teams_fit
from .plans import GpuRowsPlan
from .walk import walk_of

_THREADS = 256
# A row that takes a thread no more steps than this stays in its registers.
MOST_HELD_STEPS = 4


@dataclass(frozen=True)
class Step:
    """A stage that reads no earlier stage from memory. `result` stands for a per-row value."""

    stage: Stage
    result: Expr | None

    @property
    def sweeps(self) -> bool:
        return self.stage.per_column or self.stage.reduction is not None


def _forwarded(node: Rows) -> list[Step]:
    made: dict[Buffer, Expr] = {}
    steps = []
    for number, stage in enumerate(node.stages):
        reads = [found for expr in stage.store.exprs for found in expr.loads if found.buffer in made]
        stage = stage.rewritten(Rewriter(exprs={found: made[found.buffer] for found in reads}))
        store = stage.store
        result = None if stage.per_column else slot(f"stage{number}", store.value.dtype)
        # Rounded as memory would: another kernel may compare the stored value with a maximum found here.
        made[store.buffer] = cast(store.value if result is None else result, store.buffer.dtype)
        if result is not None or store.buffer.role != "local":
            steps.append(Step(stage, result))
    return steps


class RowsPlanner(MemberPlanner[GpuRowsPlan]):
    plan_type = GpuRowsPlan

    def __init__(self, node: Rows, device: Device) -> None:
        self.node, self._device, self.steps = node, device, _forwarded(node)
        stores = [step.stage.store for step in self.steps]
        exprs = [expr for store in stores for expr in store.exprs]
        targets = [store.target for store in stores if store.buffer.role != "local"]
        accesses = [*dict.fromkeys(found for expr in (*exprs, *targets) for found in expr.loads)]
        everything, addresses = [*exprs, *targets], main_addresses(accesses)
        self.rows = walk_of([node.row], everything, addresses)
        self.columns = walk_of([node.column], [*map(self.rows.arranged, everything)], addresses).vectorised()

    def _best(self) -> GpuRowsPlan:
        device, count, length = self._device, self.rows.steps.example, self.columns.steps.example
        idle = device.processors * 1024 // max(count, 1)
        if by_row := self.rows.stride == 1 and self.columns.stride > 1:
            rows = min(power_of_two(count), 32 if count >= 16 * device.processors else 8)
            team = min(power_of_two(min(idle, length // 4)), _THREADS // rows)
            rows = max(rows, min(_THREADS // team, power_of_two(count)), 32 // team)
        else:
            team = power_of_two(max(-(-length // MOST_HELD_STEPS), min(idle, length)))
            team = min(team, device.most_threads if length > _THREADS * MOST_HELD_STEPS else _THREADS)
            rows = max(min(_THREADS // team, power_of_two(count // device.processors)), 64 // team, 1)
        return GpuRowsPlan(team=team, rows=rows, width=self.columns.width, by_row=by_row)

    def proposals(self) -> Iterator[GpuRowsPlan]:
        best = self._best()
        yield best
        yield replace(best, team=best.team // 2, rows=best.rows * 2)
        yield replace(best, team=best.team * 2, rows=max(best.rows // 2, 1))
        yield from (replace(best, rows=rows) for rows in (best.rows * 2, best.rows // 2))
        yield replace(best, width=1)
        yield replace(best, by_row=not best.by_row)

    def in_group(self, members: int) -> list[tuple[float, GpuRowsPlan]]:
        best = self._best()
        teams = {threads: min(best.team, threads) for threads in (_THREADS, _THREADS // 2)}
        return list(
            enumerate(replace(best, team=team, rows=threads // team) for threads, team in teams.items())
        )

    def threads(self, plan: GpuRowsPlan) -> int:
        return plan.team * plan.rows

    def objections(self, plan: GpuRowsPlan) -> Iterator[str]:
        yield from unless_among(plan, "width", sorted({1, self.columns.width}))
        yield from unless_teams_fit(self._device, plan.team, plan.rows)
