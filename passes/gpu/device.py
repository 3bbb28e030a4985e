"""What kernel generation knows about a GPU."""

from dataclasses import dataclass
from typing import Literal

from .instructions import INSTRUCTIONS, GpuInstruction


@dataclass(frozen=True)
class Device:
    api: Literal["cuda", "vulkan"]
    shared_bytes: int  # The most that one workgroup may have.
    processors: int  # Of a typical device of the kind: how many workgroups make one wave.
    subgroup: int  # How many neighbouring threads are sure to be able to exchange registers.
    most_threads: int = 512
    unrolled_fmas: int = 512  # In one turn of a product's inner loop.
    floats: tuple[str, ...] = ("f16", "f32", "f64")  # Those with instructions. Halves need none.
    features: tuple[str, ...] = ()  # Those that rows of the table of instructions ask for.
    async_copy: bool = False
    # The scores and sums of attention that a thread has registers for, beside its fragments and addresses.
    most_held: int = 176

    @property
    def instructions(self) -> list[GpuInstruction]:
        """Those that an Engine issues."""
        features = ("", *self.features)
        return [each for each in INSTRUCTIONS if each.feature in features and each.engine != "wgmma"]

    def warpgroup_instruction(self, operand: str) -> GpuInstruction | None:
        rows = (each for each in INSTRUCTIONS if each.engine == "wgmma" and each.feature in self.features)
        return next((each for each in rows if each.operand == operand), None)


class Refusal(Exception):
    """The device cannot run a node. The argument says why."""
