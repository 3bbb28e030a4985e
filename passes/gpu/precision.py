"""Which type a product's operands can be multiplied in without losing anything."""

from ..loops import dtypes
from ..loops.expr import Expr
from ..loops.halves import is_exact_in
from .device import Device
from .instructions import GpuInstruction


def usable_instructions(operands: list[Expr], device: Device, tf32: bool) -> list[GpuInstruction]:
    """The fastest first. The last multiplies in the operands' own type."""

    def can_take(kind: str) -> bool:
        if kind == "tf32":
            return tf32
        return not dtypes.is_half(kind) or all(is_exact_in(value, kind) for value in operands)

    dtype = operands[0].dtype
    return [each for each in device.instructions if each.accumulator == dtype and can_take(each.operand)]


def multiplied_as(operands: list[Expr], device: Device, tf32: bool) -> str:
    """f16, bf16 or tf32 for the tensor cores; otherwise the operands' own type."""
    return usable_instructions(operands, device, tf32)[0].operand
