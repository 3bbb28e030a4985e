"""The instructions that a CPU multiplies matrices with: one element by a vector, added to a vector."""

from dataclasses import dataclass

from ..codegen.instructions import MatrixInstruction


@dataclass(frozen=True)
class CpuInstruction(MatrixInstruction):
    is_fused: bool  # Otherwise it is a multiplication and then an addition.
    # The tiles of sums that the registers can hold beside its operands: rows by vectors, the best first.
    tiles: tuple[tuple[int, int], ...]

    @property
    def lanes(self) -> int:
        return self.shape[1]


_IN_32_REGISTERS = ((6, 4), (8, 3), (10, 2), (12, 1))
_IN_16_REGISTERS = ((6, 2), (4, 3), (10, 1))
# A product that is not fused takes a register until it is added.
_IN_15_REGISTERS = ((5, 2), (8, 1))

# Of the rows for one type, the earlier is the faster.
INSTRUCTIONS = (
    CpuInstruction("avx512.f32", "f32", "f32", (1, 16, 1), 1, "avx512f", True, _IN_32_REGISTERS),
    CpuInstruction("avx512.f64", "f64", "f64", (1, 8, 1), 1, "avx512f", True, _IN_32_REGISTERS),
    CpuInstruction("fma3.f32", "f32", "f32", (1, 8, 1), 1, "fma", True, _IN_16_REGISTERS),
    CpuInstruction("fma3.f64", "f64", "f64", (1, 4, 1), 1, "fma", True, _IN_16_REGISTERS),
    CpuInstruction("avx.f32", "f32", "f32", (1, 8, 1), 1, "avx", False, _IN_15_REGISTERS),
    CpuInstruction("avx.f64", "f64", "f64", (1, 4, 1), 1, "avx", False, _IN_15_REGISTERS),
    CpuInstruction("neon.f32", "f32", "f32", (1, 4, 1), 1, "neon", True, _IN_32_REGISTERS),
    CpuInstruction("neon.f64", "f64", "f64", (1, 2, 1), 1, "neon", True, _IN_32_REGISTERS),
    CpuInstruction("baseline.f32", "f32", "f32", (1, 4, 1), 1, "", False, _IN_15_REGISTERS),
    CpuInstruction("baseline.f64", "f64", "f64", (1, 2, 1), 1, "", False, _IN_15_REGISTERS),
)
