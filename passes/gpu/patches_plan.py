"""Lists the tiles of a convolution that keeps a whole patch of its results in shared memory."""

from collections.abc import Iterator

from ..codegen.planner import unless_among
from ..loops import dtypes
from .epilogue import epilogue_words
from .instructions import GpuInstruction
from .matmul_plan import ProductPlanner, Shape
from .plans import GpuProductPlan


class PatchPlanner(ProductPlanner):
    """The node's `m` counts the elements of one patch."""

    def shapes(self, instruction: GpuInstruction, are_copied: bool) -> Iterator[Shape]:
        """Adds tiles of many rows and few columns, whose margins are a smaller share."""
        yield from super().shapes(instruction, are_copied)
        if instruction.engine == "mma":
            yield (128, 32, 4, 1, 1), 16, 0.55
        elif instruction.name == "fma.f32":
            yield (192, 64, 16, 16, 1), 8, 0.85
            yield (256, 32, 32, 8, 1), 8, 0.75
            yield (128, 32, 16, 8, 1), 8, 0.7
            yield (64, 32, 16, 8, 1), 16, 0.5

    def heights(self) -> list[int]:
        """The most elements that a patch can have, with each tile."""
        return sorted({plan.rows for _, plan in self.timed(self.instruction, 1) if plan.slices == 1})

    def shared_bytes(self, plan: GpuProductPlan) -> int:
        engine = self.tiling(plan).engine
        patch = epilogue_words(engine, engine.shape) * dtypes.SIZES[self.node.dtype]
        return max(super().shared_bytes(plan), patch)

    def ranked(self, instruction: GpuInstruction, processors: int) -> list[tuple[float, GpuProductPlan]]:
        timed = [pair for pair in self.timed(instruction, processors) if self.objection_to(pair[1]) is None]
        return sorted(timed, key=lambda pair: (pair[0], pair[1].rows))

    def objections(self, plan: GpuProductPlan) -> Iterator[str]:
        yield from unless_among(plan, "slices", [1])
        if plan.rows < (elements := self.node.m.extent.example):
            yield f"a tile must hold all {elements} elements of a patch"
        yield from super().objections(plan)
