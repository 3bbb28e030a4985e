"""Lists the tiles that a quantised product can have, by how long the device would take over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...._base.encodings import GROUP
from ...codegen.planner import unless_among
from ...loops.index import ceil_div
from ...loops.nodes import Plan
from ...loops.quantised import QuantisedProduct
from ..device import Device, Refusal
from ..epilogue import epilogue_words
from ..instructions import GpuInstruction
from ..planner import MemberPlanner, unless_it_fits, useful_bytes
from .cooperative import ByteCooperativeEngine
from .engines import ByteEngine, ByteMmaEngine, DotEngine
from .operands import RoundedProduct, group_count

# Up to here the time goes on reading the weights, and a product rounds its activations itself.
FEW_ROWS = 4
_ENGINES: dict[str, type[ByteEngine]] = {
    "fma": DotEngine,
    "mma": ByteMmaEngine,
    "coop": ByteCooperativeEngine,
}

# Rows, columns, groups, down, across and slices; and roughly the share of the matrix units' peak.
_Shape = tuple[tuple[int, int, int, int, int, int], float]


@dataclass(frozen=True, kw_only=True)
class GpuQuantisedPlan(Plan):
    """As a GpuProductPlan, with the depth of a tile counted in groups."""

    instruction: str
    rows: int
    columns: int
    groups: int
    down: int
    across: int
    slices: int = 1


def _shapes(instruction: GpuInstruction, device: Device, rows: int) -> Iterator[_Shape]:
    is_emulated = device.unrolled_fmas < 512
    if instruction.engine == "fma":
        # A narrower tile spends more of its time on the activations.
        few = min(rows, 2 if is_emulated else FEW_ROWS)
        for across, speed in ((32, 0.1), (16, 0.09), (8, 0.08), (4, 0.06)):
            slices = (32 if is_emulated else 128) // across
            yield (few, 4 * across, slices, 1, across, slices), speed
        if rows > FEW_ROWS:
            yield (16, 32, 1, 8, 8, 1) if is_emulated else (16, 64, 2, 4, 16, 2), 0.2
        if rows > FEW_ROWS and not is_emulated:
            yield (64, 64, 1, 8, 16, 1), 0.3
            yield (32, 64, 2, 8, 16, 1), 0.25
    elif rows <= FEW_ROWS:
        return
    elif instruction.engine == "mma":
        yield (64, 128, 2, 1, 4, 1), 1.0
        yield (32, 128, 4, 1, 4, 1), 0.85
        yield (32, 128, 2, 1, 4, 1), 0.75
        yield (32, 64, 4, 1, 2, 2), 0.65
        yield (32, 32, 8, 1, 1, 4), 0.5
        yield (16, 64, 4, 1, 2, 2), 0.5
        yield (16, 32, 8, 1, 1, 4), 0.4
    else:
        m, n, _ = instruction.shape
        if not is_emulated:
            yield (8 * m, 8 * n, 2, 4, 2, 1), 1.0
            yield (8 * m, 4 * n, 1, 4, 1, 1), 0.75
        yield (4 * m, 4 * n, 2, 2, 2, 1), 0.7
        yield (2 * m, 2 * n, 4, 2, 2, 1), 0.45
        yield (m, 4 * n, 2, 1, 4, 1), 0.4


class QuantisedPlanner(MemberPlanner[GpuQuantisedPlan]):
    plan_type = GpuQuantisedPlan

    def __init__(self, node: QuantisedProduct, device: Device) -> None:
        self.node, self._device = node, device
        self._instructions = {each.name: each for each in device.instructions if each.operand == "i8"}

    def engine(self, plan: GpuQuantisedPlan) -> ByteEngine:
        instruction = self._instructions[plan.instruction]
        shape = plan.rows, plan.columns, plan.groups, plan.down, plan.across, plan.slices
        return _ENGINES[instruction.engine](instruction, *shape)

    def words(self, plan: GpuQuantisedPlan) -> int:
        """One stage is filled while the other is multiplied."""
        engine, stages = self.engine(plan), 1 if ceil_div(group_count(self.node), plan.groups) == 1 else 2
        return max(stages * engine.stage_words, epilogue_words(engine))

    def threads(self, plan: GpuQuantisedPlan) -> int:
        return self.engine(plan).threads

    def can_join(self, plan: GpuQuantisedPlan, first: GpuQuantisedPlan) -> bool:
        return plan.instruction == first.instruction and super().can_join(plan, first)

    def _ranked(self, processors: int) -> list[tuple[float, GpuQuantisedPlan]]:
        node, timed = self.node, []
        batches, height, width = (max(loop.extent.example, 1) for loop in (node.batch, node.m, node.n))
        # Whatever its example, a product that does not round for itself may be given many rows.
        shaped_for = max(height, FEW_ROWS + 1) if isinstance(node, RoundedProduct) else height
        for name, instruction in self._instructions.items():
            for (rows, columns, groups, down, across, slices), speed in _shapes(
                instruction, self._device, shaped_for
            ):
                sizes = {"rows": rows, "columns": columns, "groups": groups, "down": down, "across": across}
                plan = GpuQuantisedPlan(instruction=name, slices=slices, **sizes)
                if 4 * self.words(plan) <= useful_bytes(self._device) and self.objection_to(plan) is None:
                    count = batches * math.ceil(height / rows) * math.ceil(width / columns)
                    work = rows * columns * math.ceil(group_count(node).example / groups) * groups * GROUP
                    timed.append((math.ceil(count / processors) * work / speed, plan))
        return sorted(timed, key=lambda pair: pair[0])

    def in_group(self, members: int) -> list[tuple[float, GpuQuantisedPlan]]:
        """Every member takes the same instruction, which is the fastest that suits it."""
        ranked = self._ranked(max(self._device.processors // members, 1))
        for name in self._instructions:
            if own := [pair for pair in ranked if pair[1].instruction == name]:
                return own
        raise Refusal("no tile fits in the target's shared memory")

    def proposals(self) -> Iterator[GpuQuantisedPlan]:
        for _, plan in (*self.in_group(1), *self._ranked(self._device.processors)):
            yield plan

    def objections(self, plan: GpuQuantisedPlan) -> Iterator[str]:
        node = self.node
        if isinstance(node, RoundedProduct) and not (
            node.lhs.op == "cast" and node.whole.op == "load" and node.whole.dtype == "i8"
        ):
            yield "the lhs of a RoundedProduct must convert a load of an i8"
        yield from unless_among(plan, "instruction", self._instructions)
        yield from self.engine(plan).objections(self._device)
        yield from unless_it_fits(self._device, self.threads(plan), 4 * self.words(plan))
