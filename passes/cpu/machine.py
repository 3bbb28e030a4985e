"""The facts about a CPU that kernels are shaped by."""

from collections.abc import Collection
from dataclasses import dataclass

from ..loops import dtypes

CACHE_LINE_BYTES = 64
_LARGEST_SCRATCH_BYTES = 768 << 10


@dataclass(frozen=True)
class Machine:
    lanes: int  # Of f32, in one register.
    # Register tiles for products, as rows by vectors, the most efficient first.
    tiles: tuple[tuple[int, int], ...]
    cache_bytes: int  # Level 2, for one core.
    has_fma: bool
    has_f16: bool
    pause: str = "pause"  # The instruction, if any, for a loop that waits.

    @staticmethod
    def of(architecture: str, features: Collection[str], cache_bytes: int) -> "Machine":
        if architecture == "aarch64":
            return Machine(4, ((6, 4), (8, 3), (10, 2), (12, 1)), cache_bytes, True, True, pause="")
        if "avx512f" in features:
            return Machine(16, ((6, 4), (8, 3), (10, 2), (12, 1)), cache_bytes, True, True)
        lanes, has_fma = 8 if "avx" in features else 4, "fma" in features
        tiles = ((6, 2), (4, 3), (10, 1)) if has_fma else ((5, 2), (8, 1))
        return Machine(lanes, tiles, cache_bytes, has_fma, "f16c" in features)

    def lanes_of(self, dtype: str) -> int:
        return self.lanes * 4 // max(dtypes.SIZES[dtype], 4)

    @property
    def scratch_bytes(self) -> int:
        """IREE's own tools give a workgroup as much private memory as the level-2 cache holds."""
        return min(self.cache_bytes * 3 // 4, _LARGEST_SCRATCH_BYTES)
