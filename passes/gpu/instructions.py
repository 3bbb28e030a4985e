"""The instructions that a GPU multiplies matrices with."""

from dataclasses import dataclass
from typing import Literal

from ..codegen.instructions import MatrixInstruction


@dataclass(frozen=True)
class GpuInstruction(MatrixInstruction):
    # Who issues it: each thread for itself, a warp, one of Vulkan's subgroups, or four warps together.
    engine: Literal["fma", "mma", "coop", "wgmma"]


@dataclass(frozen=True)
class CooperativeInstruction(GpuInstruction):
    subgroup: int  # The size that its kernels ask for.

    @property
    def is_emulated(self) -> bool:
        """Lavapipe spells out every product of two matrices, and takes long to compile more than a few."""
        return self.subgroup <= 8


def cooperative_feature(operand: str, shape: tuple[int, int, int], subgroup: int) -> str:
    """As the runtime names what a device lists."""
    return f"cooperativeMatrix.{operand}.{'x'.join(map(str, shape))}.subgroup{subgroup}"


def _cooperative(operand: str, shape: tuple[int, int, int], subgroup: int) -> CooperativeInstruction:
    name, feature = "coop.m{}n{}k{}.".format(*shape) + operand, cooperative_feature(operand, shape, subgroup)
    accumulator, packing = ("i32", 4) if operand == "i8" else ("f32", 2)
    return CooperativeInstruction(name, operand, accumulator, shape, packing, feature, "coop", subgroup)


# A product takes the first row that its device has and that loses nothing of its operands.
INSTRUCTIONS = (
    GpuInstruction("wgmma.m64k16.f16", "f16", "f32", (64, 8, 16), 2, "sm_90a", "wgmma"),
    GpuInstruction("wgmma.m64k16.bf16", "bf16", "f32", (64, 8, 16), 2, "sm_90a", "wgmma"),
    GpuInstruction("mma.m16n8k16.f16", "f16", "f32", (16, 8, 16), 2, "sm_80", "mma"),
    GpuInstruction("mma.m16n8k8.f16", "f16", "f32", (16, 8, 8), 2, "sm_75", "mma"),
    GpuInstruction("mma.m16n8k16.bf16", "bf16", "f32", (16, 8, 16), 2, "sm_80", "mma"),
    GpuInstruction("mma.m16n8k8.tf32", "tf32", "f32", (16, 8, 8), 1, "sm_80", "mma"),
    GpuInstruction("mma.m16n8k32.i8", "i8", "i32", (16, 8, 32), 4, "sm_80", "mma"),
    GpuInstruction("mma.m8n8k16.i8", "i8", "i32", (8, 8, 16), 4, "sm_75", "mma"),
    _cooperative("f16", (16, 16, 16), 32),
    _cooperative("bf16", (16, 16, 16), 32),
    _cooperative("f16", (8, 8, 8), 8),
    _cooperative("i8", (16, 16, 32), 32),
    _cooperative("i8", (16, 16, 16), 32),
    _cooperative("i8", (8, 8, 8), 8),
    GpuInstruction("dot.i8", "i8", "i32", (1, 1, 4), 4, "", "fma"),
    GpuInstruction("fma.f32", "f32", "f32", (1, 1, 1), 1, "", "fma"),
    # A device without f64 refuses the operands themselves, as it does in any other kernel.
    GpuInstruction("fma.f64", "f64", "f64", (1, 1, 1), 1, "", "fma"),
)
