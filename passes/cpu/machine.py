"""The facts about a CPU that kernels are shaped by."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ..loops import dtypes
from .instructions import INSTRUCTIONS, CpuInstruction

CACHE_LINE_BYTES = 64
_LARGEST_SCRATCH_BYTES = 768 << 10


@dataclass(frozen=True)
class Machine:
    instructions: tuple[CpuInstruction, ...]  # Those that it has, the fastest first.
    cache_bytes: int  # Level 2, for one core.
    has_f16: bool
    pause: str  # The instruction, if any, for a loop that waits.
    # Whether it adds floats in other units than those that multiply bytes and floats, as Zen 4 and 5 do.
    adds_beside_products: bool

    @staticmethod
    def of(architecture: str, features: Collection[str], cache_bytes: int) -> "Machine":
        is_arm = architecture == "aarch64"
        offered = {"", "neon", *features} if is_arm else {"", *features}
        instructions = tuple(each for each in INSTRUCTIONS if each.feature in offered)
        has_f16 = not offered.isdisjoint({"neon", "avx512f", "f16c"})
        is_zen_with_vnni = {"sse4a", "avx512vnni"} <= offered  # Only AMD has the first.
        return Machine(instructions, cache_bytes, has_f16, "" if is_arm else "pause", is_zen_with_vnni)

    def instructions_for(self, dtype: str) -> list[CpuInstruction]:
        return [each for each in self.instructions if each.operand == dtype]

    @property
    def has_bf16(self) -> bool:
        return bool(self.instructions_for("bf16"))

    @property
    def needs_headroom(self) -> bool:
        """Whether its best product of bytes saturates, unless two neighbours add up to at most 128."""
        return self.instructions_for("i8")[0].engine == "nibbles"

    @cached_property
    def lanes(self) -> int:
        """Of f32, in one register."""
        return self.instructions_for("f32")[0].lanes

    def lanes_of(self, dtype: str) -> int:
        return self.lanes * 4 // max(dtypes.SIZES[dtype], 4)

    @property
    def scratch_bytes(self) -> int:
        """IREE's own tools give a workgroup as much private memory as the level-2 cache holds."""
        return min(self.cache_bytes * 3 // 4, _LARGEST_SCRATCH_BYTES)
