"""How a weight is stored when `precision` narrows it. The passes read this form, and the runtime makes it."""

import math
from dataclasses import dataclass

from .signature import TensorType, Weight

PRECISIONS = ("bf16", "int8", "int4")
BITS = {"bf16": 16, "int8": 8, "int4": 4}
# Neighbours along a product's depth that share a scale: of its activations, and of 4-bit weights.
GROUP = 32
# A group whose values are all smaller takes this as its largest, so that the scale has an inverse.
LEAST_MAGNITUDE = 2.0**-100
# The rule that a report lists if each half of a group of activations has a power of two as its scale.
BINARY_SCALES = "with binary scales"
# Columns whose words lie side by side.
PANEL = 16


def zero_of(bits: int) -> int:
    """Whole numbers are stored with this added, so that none is negative."""
    return 1 << (bits - 1)


@dataclass(frozen=True)
class Encoding:
    """The weight `source`, kept as the tensor `name` and, unless it is bf16, the tensor `scales_name`.

    Whole numbers hold the view of the source that has `shape` and `strides` and starts at `offset`. Its axes
    are a batch, the columns, any taps of a window, and the depth, which is padded with zeros to whole groups.

    In panels, `name` is u32[batch, panel, word, PANEL]. Byte j of word w holds step 4w + j of the taps and
    depth; at 4 bits its low half holds step 8w + j, and its high half step 8w + 4 + j. The scales are
    f32[batch, panel, 1, PANEL] at 8 bits, and bf16[batch, panel, group, PANEL] at 4.
    Otherwise it is a table that is only looked up: u8[row, column], with an f32 scale for each row.
    """

    name: str
    source: str
    precision: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] = ()
    offset: int = 0
    in_panels: bool = True
    replaces_source: bool = True  # Otherwise something still reads the source as it is.

    @property
    def scales_name(self) -> str:
        return f"{self.name}.scales"

    @property
    def types(self) -> dict[str, TensorType]:
        if self.precision == "bf16":
            return {self.name: TensorType("bf16", self.shape)}
        batch, columns, *taps, depth = self.shape
        if not self.in_panels:
            return {
                self.name: TensorType("u8", (columns, depth)),
                self.scales_name: TensorType("f32", (columns,)),
            }
        panels, groups, bits = (
            -(-columns // PANEL),
            math.prod(taps) * -(-depth // GROUP),
            BITS[self.precision],
        )
        dtype, scales = ("f32", 1) if bits == 8 else ("bf16", groups)
        return {
            self.name: TensorType("u32", (batch, panels, groups * GROUP * bits // 32, PANEL)),
            self.scales_name: TensorType(dtype, (batch, panels, scales, PANEL)),
        }


@dataclass(frozen=True, kw_only=True)
class NarrowWeight(Weight):
    """One of an encoding's tensors. Where a checkpoint lacks it, it is made from the source's values."""

    source: Weight
    encoding: Encoding
