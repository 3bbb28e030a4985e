"""What a row of a back end's table of matrix instructions says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MatrixInstruction:
    """Adds the product of an m x k and a k x n matrix to m x n sums. Plans refer to it by `name`."""

    name: str
    operand: str  # The type that both sides are multiplied in.
    accumulator: str
    shape: tuple[int, int, int]  # m, n and k.
    packing: int  # How many neighbours along k share one word of an operand's register.
    feature: str  # What a device must have; empty if any will do.
