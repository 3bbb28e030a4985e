"""Lists the tiles that a product can have, by how long the device would take over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..codegen.planner import unless_among, unless_multiple
from ..codegen.row_groups import slot_count
from ..loops import dtypes
from ..loops.domain import extents_of, volume
from ..loops.expr import Rewriter
from ..loops.index import ONE, Index, Var, ceil_div, unflatten
from ..loops.nodes import Contraction
from .cooperative.engine import cooperative_shapes
from .device import Device, Refusal
from .engine_kinds import engine_for
from .engines import Engine
from .epilogue import epilogue_words
from .instructions import GpuInstruction
from .planner import MemberPlanner, unless_it_fits, useful_bytes
from .plans import GpuProductPlan
from .precision import usable_instructions
from .tiles import Operand, Tile

_STAGES = (4, 3, 2)

# Rows, columns, down, across and slices; the depth in words; and roughly the share of a processor's peak.
Shape = tuple[tuple[int, int, int, int, int], int, float]


@dataclass(frozen=True)
class Tiling:
    """A plan, as it lays out one product's operands."""

    engine: Engine
    tiles: tuple[Tile, Tile]
    stages: int

    @property
    def words(self) -> int:
        return max(self.stages * sum(tile.words for tile in self.tiles), epilogue_words(self.engine))


def workgroups(node: Contraction, rows: int, columns: int) -> tuple[Index, Index, Index]:
    if node.starts is not None:
        return ONE, slot_count(node, rows), ceil_div(node.n.extent, columns)
    return node.batch.extent, ceil_div(node.m.extent, rows), ceil_div(node.n.extent, columns)


def operands_of(node: Contraction) -> tuple[Operand, Operand]:
    """Over one k, however many the node has."""
    k = Var("k", volume(node.k))
    flat = Rewriter(dict(zip(node.k, unflatten(k.index, extents_of(node.k)), strict=True)))
    return Operand(flat(node.lhs), node.m, k), Operand(flat(node.rhs), node.n, k)


class ProductPlanner(MemberPlanner[GpuProductPlan]):
    plan_type = GpuProductPlan

    def __init__(self, node: Contraction, device: Device, tf32: bool) -> None:
        self.node, self.device, self._operands = node, device, operands_of(node)
        usable = usable_instructions([operand.value for operand in self._operands], device, tf32)
        self._instructions, self.instruction = {each.name: each for each in usable}, usable[0]

    def shapes(self, instruction: GpuInstruction, are_copied: bool) -> Iterator[Shape]:
        if instruction.engine == "coop":
            yield from cooperative_shapes(instruction)
            return
        if instruction.engine == "mma":
            # Operands that pass through registers leave too few for 128 sums a thread.
            if are_copied:
                yield (128, 256, 2, 4, 1), 16, 1.1
            yield (128, 128, 2, 2 if are_copied else 4, 1), 16, 1.0
            yield (128, 64, 2 if are_copied else 4, 2, 1), 16, 0.8
            yield (64, 64, 2, 2, 1), 32 if are_copied else 16, 0.6
            yield (32, 32, 2, 2, 1), 32, 0.3
            yield (16, 64, 1, 4, 1), 32, 0.25
            return
        is_single = instruction.accumulator == "f32"
        if is_single:
            yield (128, 128, 16, 16, 1), 8, 1.0
            yield (128, 64, 16, 8, 1), 8, 0.9
            yield (64, 64, 8, 8, 2), 16, 0.8
        yield (64, 64, 16, 16, 1), 16 if is_single else 4, 0.55
        yield (32, 32, 8, 8, 4), 32, 0.45
        yield (32, 32, 8, 8, 2), 8, 0.35
        yield (8, 32, 2, 8, 8), 32, 0.2

    def tiling(self, plan: GpuProductPlan) -> Tiling:
        shape = plan.rows, plan.columns, plan.down, plan.across, plan.slices
        engine, (lhs, rhs) = engine_for(self._instructions[plan.instruction], *shape), self._operands
        tiles = (
            engine.tile(plan.rows, plan.depth, lhs.along_k),
            engine.tile(plan.columns, plan.depth, rhs.along_k),
        )
        return Tiling(engine, tiles, plan.stages)

    def shared_bytes(self, plan: GpuProductPlan) -> int:
        return self.tiling(plan).words * dtypes.SIZES[self.node.dtype]

    def _are_copied(self, instruction: GpuInstruction) -> bool:
        """Whether both operands reach shared memory without passing through registers."""
        engine = engine_for(instruction, rows=1, columns=1, down=1, across=1)
        return all(o.is_copied(engine.tile(1, 1, o.along_k), self.device) for o in self._operands)

    def timed(self, instruction: GpuInstruction, processors: int) -> list[tuple[float, GpuProductPlan]]:
        """Each shape that fits, with as many stages as do, and its time in multiplications."""
        timed, are_copied = [], self._are_copied(instruction)
        for (rows, columns, down, across, slices), words, speed in self.shapes(instruction, are_copied):
            depth = words * instruction.packing
            shape = {"rows": rows, "columns": columns, "down": down, "across": across, "slices": slices}
            plans = (
                GpuProductPlan(instruction=instruction.name, depth=depth, stages=stages, **shape)
                for stages in (_STAGES if are_copied else _STAGES[-1:])
            )
            if plan := next((p for p in plans if self.shared_bytes(p) <= useful_bytes(self.device)), None):
                count = math.prod(size.example for size in workgroups(self.node, rows, columns))
                work = rows * columns * math.ceil(volume(self.node.k).example / depth) * depth
                timed.append((math.ceil(count / processors) * work / speed, plan))
        return timed

    def ranked(self, instruction: GpuInstruction, processors: int) -> list[tuple[float, GpuProductPlan]]:
        # Of two that take as long, the one with fewer threads comes first, and then the smaller tile.
        timed = reversed(self.timed(instruction, processors))
        return sorted(timed, key=lambda pair: (pair[0], self.threads(pair[1])))

    def in_group(self, members: int) -> list[tuple[float, GpuProductPlan]]:
        if ranked := self.ranked(self.instruction, max(self.device.processors // members, 1)):
            return ranked
        raise Refusal("no tile fits in the target's shared memory")

    def best(self) -> tuple[float, GpuProductPlan]:
        return self.in_group(1)[0]

    def proposals(self) -> Iterator[GpuProductPlan]:
        for instruction in self._instructions.values():
            for _, plan in self.ranked(instruction, self.device.processors):
                yield from (replace(plan, stages=stages) for stages in _STAGES if stages <= plan.stages)

    def threads(self, plan: GpuProductPlan) -> int:
        return self.tiling(plan).engine.threads

    def can_join(self, plan: GpuProductPlan, first: GpuProductPlan) -> bool:
        """The members' tiles take turns in one array."""
        return plan.instruction == first.instruction and super().can_join(plan, first)

    def objections(self, plan: GpuProductPlan) -> Iterator[str]:
        yield from unless_among(plan, "instruction", self._instructions)
        yield from unless_among(plan, "stages", _STAGES)
        engine = self.tiling(plan).engine
        yield from engine.objections(self.device)
        yield from unless_multiple(plan, "depth", engine.depth_unit)
        yield from unless_it_fits(self.device, engine.threads, self.shared_bytes(plan))
