"""A kernel that can be tuned, as plain data: it passes from the compiler to the process that times it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrialOperand:
    dtype: str
    shapes: tuple[tuple[int, ...], ...]  # For each of the subject's `sizes`.
    is_written: bool
    is_constant: bool
    index_below: int = 0  # If not zero, its values are indices into an axis of this length.
    literal: str = ""  # Its bytes in hexadecimal, if the program fixes them.


@dataclass(frozen=True)
class Subject:
    """Stands for all the nests that are alike.

    A trial of it is a function of its sizes, then its operands. `NAME` launches the kernel once, and
    `NAME_timed` `repeats` times.
    """

    key: str
    kind: str
    launches: int  # In one call of each entry point.
    work: int  # Of one launch, in bytes moved or their worth in arithmetic. Only a first guess.
    repeats: int
    tolerance: float  # Of the largest result.
    sizes: tuple[tuple[int, ...], ...]  # The examples of its dynamic sizes, then perhaps smaller ones.
    operands: tuple[TrialOperand, ...]
    plans: tuple[str, ...]  # The default, then the other candidates in the order to try them.
    text: str  # The nest, in the loop IR.
