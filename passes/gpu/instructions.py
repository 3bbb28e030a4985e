"""The instructions that a GPU multiplies matrices with."""

from dataclasses import dataclass
from typing import Literal

from ..codegen.instructions import MatrixInstruction


@dataclass(frozen=True)
class GpuInstruction(MatrixInstruction):
    # Which engine issues it: each thread for itself, or a warp together on the tensor cores.
    engine: Literal["fma", "mma"]


# A product takes the first row that its device has and that loses nothing of its operands.
INSTRUCTIONS = (
    GpuInstruction("mma.m16n8k16.f16", "f16", "f32", (16, 8, 16), 2, "sm_80", "mma"),
    GpuInstruction("mma.m16n8k8.f16", "f16", "f32", (16, 8, 8), 2, "sm_75", "mma"),
    GpuInstruction("mma.m16n8k16.bf16", "bf16", "f32", (16, 8, 16), 2, "sm_80", "mma"),
    GpuInstruction("mma.m16n8k8.tf32", "tf32", "f32", (16, 8, 8), 1, "sm_80", "mma"),
    GpuInstruction("fma.f32", "f32", "f32", (1, 1, 1), 1, "", "fma"),
    # A device without f64 refuses the operands themselves, as it does in any other kernel.
    GpuInstruction("fma.f64", "f64", "f64", (1, 1, 1), 1, "", "fma"),
)
