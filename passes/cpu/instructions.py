"""The instructions that a CPU multiplies matrices with: one element by a vector, added to a vector."""

from dataclasses import dataclass

from ..codegen.instructions import MatrixInstruction


@dataclass(frozen=True)
class CpuInstruction(MatrixInstruction):
    is_fused: bool  # Otherwise it is a multiplication and then an addition.
    # The tiles of sums that the registers can hold beside its operands: rows by vectors, the best first.
    tiles: tuple[tuple[int, int], ...]
    intrinsic: str = ""  # LLVM's name for it, if it is not plain arithmetic.
    engine: str = ""  # For bytes: how `quantised/engines.py` issues it.

    @property
    def lanes(self) -> int:
        return self.shape[1]


_IN_32_REGISTERS = ((6, 4), (8, 3), (10, 2), (12, 1))
_IN_16_REGISTERS = ((6, 2), (4, 3), (10, 1))
# A product that is not fused takes a register until it is added.
_IN_15_REGISTERS = ((5, 2), (8, 1))
# A product of bytes holds the whole sums of one group beside the scaled sums of those before it.
_TWICE_IN_32 = ((6, 2), (3, 4), (12, 1))
_TWICE_IN_16 = ((5, 2), (6, 1))


def _of_pairs(name: str, lanes: int, feature: str, intrinsic: str) -> CpuInstruction:
    return CpuInstruction(name, "bf16", "f32", (1, lanes, 2), 2, feature, True, _IN_32_REGISTERS, intrinsic)


def _of_bytes(
    name: str,
    shape: tuple[int, int, int],
    feature: str,
    tiles: tuple[tuple[int, int], ...],
    engine: str,
    intrinsic: str = "",
) -> CpuInstruction:
    is_fused = feature not in ("", "ssse3")
    return CpuInstruction(name, "i8", "i32", shape, 4, feature, is_fused, tiles, intrinsic, engine)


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
    _of_pairs("avx512.bf16", 16, "avx512bf16", "x86.avx512bf16.dpbf16ps.{bits}"),
    _of_pairs("neon.bf16", 4, "bf16", "aarch64.neon.bfdot"),
    _of_bytes("avx512vnni.i8", (1, 16, 4), "avx512vnni", _TWICE_IN_32, "vnni", "x86.avx512.vpdpbusd.512"),
    _of_bytes("avxvnni.i8", (1, 8, 4), "avxvnni", _TWICE_IN_16, "vnni", "x86.avx512.vpdpbusd.256"),
    _of_bytes("avx512bw.i8", (1, 16, 4), "avx512bw", _TWICE_IN_32, "nibbles", "x86.avx512.pmaddubs.w.512"),
    _of_bytes("avx2.i8", (1, 8, 4), "avx2", ((4, 2), (5, 2)), "nibbles", "x86.avx2.pmadd.ub.sw"),
    _of_bytes("ssse3.i8", (1, 4, 4), "ssse3", ((4, 2),), "nibbles", "x86.ssse3.pmadd.ub.sw.128"),
    _of_bytes("i8mm.i8", (2, 4, 8), "i8mm", ((4, 2), (4, 4), (8, 2)), "mmla", "aarch64.neon.usmmla"),
    _of_bytes("dotprod.i8", (1, 4, 4), "dotprod", ((4, 2), (4, 4), (6, 2)), "sdot", "aarch64.neon.sdot"),
    _of_bytes("baseline.i8", (1, 4, 4), "", ((2, 2),), "plain"),
)
