"""Makes the narrow form of a weight from its values, as `_base/encodings.py` lays it out.

Values that share a scale with a NaN or an infinity get a scale of NaN, and so make NaN of all they reach.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .._base import dtypes, machine
from .._base.encodings import BITS, GROUP, PANEL, Encoding, zero_of

# The work on this many values stays in the level-2 cache.
_VALUES_AT_ONCE = 1 << 16
# The whole numbers to which the search maps a group's largest value. Past -8 it is clipped, to fit the rest.
_TRIALS = (-8.0, *(-step / 4 for step in range(26, 38) if step != 32), 7.0)
# In steps. An 8-bit weight is off by at most this and a half.
_MOST_LEAN = 1 / 16


def encode(encoding: Encoding, source: np.ndarray) -> dict[str, np.ndarray]:
    """The tensors of `encoding.types`."""
    if encoding.precision == "bf16":
        with np.errstate(all="ignore"):
            return {encoding.name: source.astype(dtypes.NUMPY["bf16"])}
    flat = np.ascontiguousarray(source).reshape(-1)[encoding.offset :]
    strides = [stride * flat.itemsize for stride in encoding.strides]
    view = np.lib.stride_tricks.as_strided(flat, encoding.shape, strides, writeable=False)
    made = {
        name: np.empty(dtypes.static_shape(kind), dtypes.NUMPY[kind.dtype])
        for name, kind in encoding.types.items()
    }
    values, scales = made.values()
    batches, columns, *depth = encoding.shape
    step = max(_VALUES_AT_ONCE // (PANEL * math.prod(depth)), 1) * PANEL

    def fill(place: tuple[int, int]) -> None:
        batch, first = place
        part, panels = view[batch, first : first + step], slice(first // PANEL, (first + step) // PANEL)
        with np.errstate(all="ignore"):
            if encoding.in_panels:
                values[batch, panels], scales[batch, panels] = _panels(part, BITS[encoding.precision])
            else:
                whole, scales[first : first + step] = to_8_bits(part.astype(np.float32))
                values[first : first + step] = whole + zero_of(8)

    with ThreadPoolExecutor(min(machine.core_count(), 8)) as pool:
        list(pool.map(fill, [(b, first) for b in range(batches) for first in range(0, columns, step)]))
    return made


def _panels(part: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    columns, *taps, depth = part.shape
    padded = np.zeros((columns + -columns % PANEL, *taps, depth + -depth % GROUP), np.float32)
    padded[:columns, ..., :depth] = part
    whole, scales = to_8_bits(padded.reshape(len(padded), -1)) if bits == 8 else to_4_bits(padded)
    stored = (whole + zero_of(bits)).astype(np.uint8).reshape(-1, 2, 4)
    if bits == 4:
        stored = stored[:, 0] | stored[:, 1] << 4
    words = stored.reshape(-1).view("<u4")
    panels = len(padded) // PANEL
    return words.reshape(panels, PANEL, -1).swapaxes(1, 2), scales.reshape(panels, PANEL, -1).swapaxes(1, 2)


@np.errstate(all="ignore")
def to_8_bits(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from -127 to 127, and a scale for each row.

    A row is rounded a little up or down, so that its errors nearly cancel. Their sum would otherwise be
    multiplied by the mean of the activations, which after a ReLU is large.
    """
    scales = _unless_infinite(np.abs(rows).max(axis=1) / np.float32(127))
    steps = rows / scales[:, None]
    steps[~(scales > 0)] = 0
    # Neither the order of a row nor its padding may change the result.
    total, count = steps.sum(axis=1, dtype=np.float64), np.count_nonzero(steps, axis=1).clip(1)
    whole, lean = np.rint(steps), np.zeros(len(rows))
    for _ in range(2):
        lean = (lean + (total - whole.sum(axis=1)) / count).clip(-_MOST_LEAN, _MOST_LEAN)
        np.rint(np.add(steps, lean.astype(np.float32)[:, None], out=whole), out=whole)
    return whole.clip(-127, 127, out=whole), scales


@np.errstate(all="ignore")
def to_4_bits(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whole numbers from -8 to 7 in rows of a group, and the bf16 scale of least squared error for each."""
    groups = np.ascontiguousarray(values.reshape(-1, GROUP).T)  # NumPy is quicker along the longer axis.
    high, low = groups.max(axis=0), groups.min(axis=0)
    extreme = _unless_infinite(np.where(high > -low, high, low))
    unit = np.nan_to_num(groups / extreme, copy=False)
    best, kept = np.zeros_like(extreme), np.zeros_like(extreme)
    whole = np.empty_like(unit)
    for trial in _TRIALS:
        np.rint(np.multiply(unit, np.float32(trial), out=whole), out=whole).clip(-8, 7, out=whole)
        overlap = np.einsum("ij,ij->j", whole, unit)
        scale = overlap / np.einsum("ij,ij->j", whole, whole)
        # With its own least-squares scale, the error is the group's sum of squares less this.
        explained = scale * overlap
        best, kept = np.where(explained > kept, scale, best), np.fmax(explained, kept)
    scales = (best * extreme).astype(dtypes.NUMPY["bf16"])
    return _rounded(groups, scales.astype(np.float32), -8, 7).T.copy(), scales


def _unless_infinite(values: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(values), np.float32("nan"), values)


def _rounded(values: np.ndarray, scales: np.ndarray, least: int, most: int) -> np.ndarray:
    whole: np.ndarray = np.nan_to_num(np.rint(values / scales), copy=False)
    return whole.clip(least, most, out=whole)
