"""Lists attention's tiles. A head too deep is taken in pieces, and one too wide by several workgroups."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..codegen.planner import Planner, unless_among, unless_multiple
from ..loops import dtypes
from ..loops.nodes import Attention, AttentionGradient
from ..schedule.inline import cost
from .device import Device
from .engine_kinds import engine_for
from .engines import Engine
from .epilogue import epilogue_words
from .instructions import GpuInstruction
from .lanes import WIDTH, is_multiple
from .planner import unless_it_fits, useful_bytes
from .plans import GpuAttentionPlan
from .precision import usable_instructions
from .tiles import Operand, Tile

# The most queries, keys and elements of a head in one tile, the best first.
_SHAPES = ((64, 64, 128), (64, 32, 128), (64, 32, 64), (32, 32, 64), (32, 32, 32), (16, 32, 16), (16, 16, 8))
_CAUSAL_COST = 2


@dataclass(frozen=True)
class AttentionTiling:
    """Both products give a thread the same rows, which it shares with the `team` of threads next to it."""

    scores: Engine
    results: Engine
    team: int
    tiles: tuple[Tile, ...]  # Of each operand and, unless they stay in registers, of the weights.

    @property
    def words(self) -> int:
        return max(sum(tile.words for tile in self.tiles), epilogue_words(self.results))


def attention_operands(node: Attention) -> list[Operand]:
    """The queries and keys of each dot product, and then the values."""
    pairs = [(Operand(d.queries, node.m, d.depth), Operand(d.keys, node.key, d.depth)) for d in node.dots]
    return [*(operand for pair in pairs for operand in pair), Operand(node.values, node.n, node.key)]


def _even_pieces(size: int, longest: int, unit: int) -> int:
    return math.ceil(size / math.ceil(size / longest) / unit) * unit


class AttentionPlanner(Planner[GpuAttentionPlan]):
    plan_type = GpuAttentionPlan
    engines: tuple[str, ...] = ("mma", "fma")

    def __init__(self, node: Attention, device: Device) -> None:
        self.node, self._device, self._operands = node, device, attention_operands(node)
        usable = usable_instructions([operand.value for operand in self._operands], device, tf32=False)
        if isinstance(node, AttentionGradient):
            usable = [each for each in usable if each.operand in (node.dtype, node.weight_dtype)]
        self.multiplied_as = usable[0].operand
        self._instructions = {each.name: each for each in usable if each.engine in self.engines}

    def tiling(self, plan: GpuAttentionPlan) -> AttentionTiling:
        instruction = self._instructions[plan.instruction]
        in_registers = instruction.engine == "mma"
        down = plan.queries // plan.blocks // (16 if in_registers else WIDTH)
        across = 1 if in_registers else plan.keys // WIDTH
        scores = engine_for(instruction, plan.queries, plan.keys, down, across)
        sizes = [(plan.queries, plan.depth), (plan.keys, plan.depth)] * len(self.node.dots)
        sizes.append((plan.columns, plan.keys))
        tiles = [scores.tile(*size, o.along_k) for size, o in zip(sizes, self._operands, strict=True)]
        if not in_registers:
            tiles.append(scores.tile(plan.queries, plan.keys, along_k=True))
        results = replace(scores, columns=plan.columns)
        return AttentionTiling(scores, results, 4 if in_registers else across, tuple(tiles))

    def _shared_bytes(self, plan: GpuAttentionPlan) -> int:
        tiling, dtype = self.tiling(plan), self.node.dtype
        by_shuffles = tiling.team <= self._device.subgroup and dtype == "f32"
        return (tiling.words + (0 if by_shuffles else plan.queries * tiling.team)) * dtypes.SIZES[dtype]

    def proposals(self) -> Iterator[GpuAttentionPlan]:
        node, queries = self.node, self.node.m.extent.example
        fills_device = node.batch.extent.example * math.ceil(queries / 64) >= self._device.processors // 2
        best_rows = 64 if queries > 32 and fills_device else 32 if queries > 16 else 16
        most_keys = 64 if node.key.extent.example > 32 else 32
        for instruction in self._instructions.values():
            yield from self._with_tall_warps(instruction)
            for most_rows in (best_rows, 2 * best_rows, max(best_rows // 2, 16)):
                for rows, keys, head in _SHAPES:
                    plan = self._shaped(instruction, min(rows, most_rows), min(keys, most_keys), head)
                    if self._shared_bytes(plan) <= useful_bytes(self._device):
                        yield plan

    def _is_copied(self, instruction: GpuInstruction) -> bool:
        return self._device.async_copy and all(o.is_plain(instruction.operand) for o in self._operands)

    def _with_tall_warps(self, instruction: GpuInstruction) -> Iterator[GpuAttentionPlan]:
        """Warps of 32 rows read half as much shared memory as those of 16, if they have the registers."""
        node, rows = self.node, 128
        queries = node.m.extent.example
        blocks = math.ceil(queries / rows)
        is_busy = node.batch.extent.example * blocks >= self._device.processors
        is_full = blocks * rows <= 1.15 * math.ceil(queries / 64) * 64
        if instruction.engine != "mma" or not (self._is_copied(instruction) and is_busy and is_full):
            return
        is_light = node.weight.op == "const" and not any(node.key in e.variables for e in node.score.loads)
        for keys in (64, 32):
            plan = replace(self._shaped(instruction, rows, keys, 128), blocks=2)
            held = plan.columns + keys * (len(node.dots) + (not is_light))
            # Each copy of a ragged tile needs a test and an address of its own.
            is_ragged = not is_multiple(node.key.extent, keys) or plan.columns != node.n.extent
            held += keys // 2 * (is_ragged or cost(node.score) > _CAUSAL_COST)
            if held <= self._device.most_held and self._shared_bytes(plan) <= useful_bytes(self._device):
                yield plan

    def _shaped(self, instruction: GpuInstruction, rows: int, keys: int, head: int) -> GpuAttentionPlan:
        if instruction.engine == "mma":
            if not self._is_copied(instruction):
                head, keys = min(head, 64), min(keys, 32)
            rows, depth_unit, unit = max(rows, 32), 16, 16
        else:
            if instruction.accumulator == "f64":
                head, keys = min(head, 32), min(keys, 32)
            depth_unit, unit = 8, keys
        return GpuAttentionPlan(
            instruction=instruction.name,
            queries=rows,
            keys=keys,
            depth=_even_pieces(max(dot.depth.extent.example for dot in self.node.dots), head, depth_unit),
            columns=_even_pieces(self.node.n.extent.example, max(head, unit), unit),
        )

    def objections(self, plan: GpuAttentionPlan) -> Iterator[str]:
        yield from unless_among(plan, "instruction", self._instructions)
        yield from unless_multiple(plan, "queries", 16 * plan.blocks)
        yield from unless_among(plan, "keys", (16, 32, 64, 128))
        tiling, subgroup = self.tiling(plan), self._device.subgroup
        yield from unless_multiple(plan, "depth", tiling.scores.depth_unit)
        yield from unless_multiple(plan, "columns", tiling.results.block[1])
        yield from tiling.results.objections(self._device)
        if tiling.scores.threads % subgroup:
            yield f"a workgroup must be whole subgroups of {subgroup} threads"
        yield from unless_it_fits(self._device, tiling.scores.threads, self._shared_bytes(plan))
