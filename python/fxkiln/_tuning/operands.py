"""Inputs on which a faulty kernel would show, and the comparison of what two kernels make of them."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from .._base import dtypes
from .._base.trials import TrialOperand

# Signs show a term that is missing from a long sum. Without them, roots and logarithms stay finite.
DRAWS = ("signed", "positive")
# Follows each operand, to show a store past its end.
MARGIN_BYTES = 4096
# A prime, so that no stride of a kernel meets the same values again.
_PERIOD = 262_147
_MASK_DENSITY = 0.75
_SMALL_INTEGERS = 100


@functools.cache
def _uniform() -> np.ndarray:
    return np.random.default_rng(0).random(_PERIOD)


def draw(operand: TrialOperand, shape: Sequence[int], kind: str, seed: int) -> np.ndarray:
    """The bytes of an operand and its margin. What a kernel writes is drawn too, so that a gap shows."""
    dtype, row = dtypes.NUMPY[operand.dtype], dtypes.TABLE[operand.dtype]
    count = math.prod(shape) + MARGIN_BYTES // dtype.itemsize
    unit = np.random.default_rng([seed, DRAWS.index(kind)]).permutation(_uniform())[:count]
    if row.kind == "float":
        values = 3 * unit - 1.5 if kind == "signed" else unit + 0.25
    elif row.kind == "bool":
        values = unit < (_MASK_DENSITY if kind == "signed" else 1 - _MASK_DENSITY)
    else:
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        if operand.index_below:
            least, most = 0, min(operand.index_below - 1, most)
        elif kind == "positive":
            least, most = 1, _SMALL_INTEGERS
        elif row.bits > 8 and not (
            operand.is_constant and row.kind == "unsigned"
        ):  # Those may be packed bits.
            least, most = max(least, -_SMALL_INTEGERS), _SMALL_INTEGERS
        values = least + np.floor(unit * (most + 1 - least))
    data = np.resize(values.astype(dtype), count).view(np.uint8)
    literal = np.frombuffer(bytes.fromhex(operand.literal), np.uint8)
    data[: literal.size] = literal
    return data


def _numbers(data: np.ndarray, dtype: str) -> np.ndarray:
    values = data[:-MARGIN_BYTES].view(dtypes.NUMPY[dtype])
    return values.astype(np.float32) if dtype in dtypes.HALVES else values


def is_telling(before: np.ndarray, after: np.ndarray, dtype: str) -> bool:
    """Whether a kernel's results are mostly finite. Any kernel at all can agree on NaN."""
    old, new = _numbers(before, dtype), _numbers(after, dtype)
    changed = old != new
    return bool(2 * np.count_nonzero(changed & np.isfinite(new)) >= np.count_nonzero(changed))


def difference(got: np.ndarray, want: np.ndarray, dtype: str, tolerance: float) -> str | None:
    """How the bytes of an operand, with its margin, differ from those that the default plan left."""
    if np.array_equal(got, want):
        return None
    if not np.array_equal(got[-MARGIN_BYTES:], want[-MARGIN_BYTES:]):
        return "it writes past the end of a result"
    return mismatch(_numbers(got, dtype), _numbers(want, dtype), tolerance)


def mismatch(got: np.ndarray, want: np.ndarray, tolerance: float) -> str | None:
    if want.dtype.kind != "f":
        count = np.count_nonzero(got != want)
        return f"{count} of {want.size} integers differ from the default plan's" if count else None
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return "it has NaN or infinity in other places than the default plan"
    wanted = np.abs(want[finite], dtype=np.float64)
    errors = np.abs(np.subtract(got[finite], want[finite], dtype=np.float64))
    if not errors.any():
        return None
    # Roundings touch few results, or touch them lightly. A small fault in all of them shows in the mean.
    worst = max(errors.max() / (wanted.max() or 1e-300), 2 * errors.mean() / (wanted.mean() or 1e-300))
    return (
        f"its results differ from the default plan's by {worst:.2g} of their size"
        if worst > tolerance
        else None
    )
