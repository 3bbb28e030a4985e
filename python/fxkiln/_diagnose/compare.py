"""What "matches eager" means, for results and for in-place updates."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from .._base import dtypes
from .._base.signature import TensorType
from .._runtime.tensors import as_array

TOLERANCES = {"f64": 1e-9, "f32": 1e-3, "f16": 2e-2, "bf16": 5e-2}
SINGLE_F32_OP_TOLERANCE = 1e-4
# Past these, a `precision` has spoilt a result, and not just rounded it.
NARROWED_TOLERANCES = {"bf16": 5e-2, "int8": 1e-1, "int4": 5e-1}
# Some gradients are mathematically zero, so an update is also judged against the model's largest.
_SHARE_OF_LARGEST_UPDATE = 1e-3


@dataclass(frozen=True)
class Comparison:
    """`error` is the largest difference, relative to the reference's scale. `problem` is empty on a match."""

    name: str
    error: float
    tolerance: float
    problem: str = ""

    @property
    def ok(self) -> bool:
        return not self.problem

    def __str__(self) -> str:
        return f"{self.name}: {self.problem or f'error {self.error:.2g}'}"


@dataclass(frozen=True)
class Update:
    """A tensor before a call, after it, and after eager's."""

    old: Any
    got: Any
    want: Any


def compare(name: str, got: Any, want: Any, tolerance: float, dtype: str | None = None) -> Comparison:
    """Floats must be within `tolerance` of the largest finite `|want|`; all else is exact.

    `dtype` is the type that `got` must have, where the reference was computed in a wider one.
    """
    if want is None or isinstance(want, bool | int | float | str):
        close = (
            isinstance(got, float) and isinstance(want, float) and math.isclose(got, want, rel_tol=tolerance)
        )
        same = close or repr(got) == repr(want)
        return Comparison(name, 0.0, tolerance, "" if same else f"got {got!r}, expected {want!r}")
    expected = as_array(want)
    return _within(name, as_array(got), expected, dtype, tolerance, _largest(expected), 0.0)


def loss(pairs: Iterable[tuple[Any, Any]]) -> float:
    """The largest, over (got, want) tensors of floats, of the norm of the difference over that of `want`."""
    losses = [0.0]
    for got, want in pairs:
        if getattr(want, "dtype", None) is None or dtypes.name_of(want.dtype) not in dtypes.FLOATS:
            continue
        got, want = (as_array(each).astype(np.float64) for each in (got, want))
        finite = np.isfinite(want)
        if got.shape != want.shape or not np.isfinite(got[finite]).all():
            return math.inf
        error, size = (float(np.linalg.norm(each)) for each in (got[finite] - want[finite], want[finite]))
        losses.append(error / size if size else math.inf if error else 0.0)
    return max(losses)


def compare_updates(updates: Mapping[str, Update], tolerance: float) -> list[Comparison]:
    """Judges new minus old, since a training step that does nothing is close to eager's parameters."""
    with np.errstate(all="ignore"):
        sizes = {
            name: _largest(_wide(as_array(update.want)) - _wide(as_array(update.old)))
            for name, update in updates.items()
            if dtypes.name_of(update.old.dtype) in dtypes.FLOATS
        }
    floor = _SHARE_OF_LARGEST_UPDATE * max(sizes.values(), default=0.0)
    comparisons = []
    for name, update in updates.items():
        old, got, want = as_array(update.old), as_array(update.got), as_array(update.want)
        ulp = float(ml_dtypes.finfo(old.dtype).eps) * _power_of_two(_largest(want)) if name in sizes else 0.0
        scale = max(sizes.get(name, 0.0), floor)
        comparisons.append(_within(name, got, want, dtypes.name_of(old.dtype), tolerance, scale, ulp))
    return comparisons


def _power_of_two(value: float) -> float:
    return math.ldexp(0.5, math.frexp(value)[1]) if value else 0.0


def _wide(array: np.ndarray) -> np.ndarray:
    return array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)


def _largest(array: np.ndarray) -> float:
    if dtypes.name_of(array.dtype) not in dtypes.FLOATS:
        return 0.0
    wide = _wide(array)
    return float(np.max(np.abs(wide), where=np.isfinite(wide), initial=0.0))


def _within(
    name: str,
    got: np.ndarray,
    want: np.ndarray,
    dtype: str | None,
    tolerance: float,
    scale: float,
    slack: float,
) -> Comparison:
    expected = TensorType(dtype or dtypes.name_of(want.dtype), want.shape)
    if dtypes.type_of(got) != expected:
        problem = f"got {dtypes.spell(dtypes.type_of(got))}, expected {dtypes.spell(expected)}"
        return Comparison(name, math.inf, tolerance, problem)
    if expected.dtype not in dtypes.FLOATS:
        return _differences(name, got != want, got, want, math.inf, 0.0)

    with np.errstate(all="ignore"):
        # A wider reference is first rounded as a result is, which may make it infinite.
        got, want = _wide(got), _wide(want.astype(got.dtype, copy=False))
        finite = np.isfinite(want) & np.isfinite(got)
        misplaced = ~finite & (got != want) & ~(np.isnan(got) & np.isnan(want))
        if misplaced.any():
            return _differences(name, misplaced, got, want, math.inf, tolerance)
        excess = np.where(finite, np.abs(got - want), 0.0)
        largest = max(float(excess.max(initial=0.0)) - slack, 0.0)
        error = largest / scale if scale else math.inf if largest else 0.0
        if error <= tolerance:
            return Comparison(name, error, tolerance)
        return _differences(
            name, excess >= min(excess.max(), tolerance * scale + slack), got, want, error, tolerance, excess
        )


def _differences(
    name: str,
    wrong: np.ndarray,
    got: np.ndarray,
    want: np.ndarray,
    error: float,
    tolerance: float,
    excess: np.ndarray | None = None,
) -> Comparison:
    if not wrong.any():
        return Comparison(name, 0.0, tolerance)
    at = tuple(map(int, np.unravel_index(np.argmax(wrong if excess is None else excess), got.shape)))
    size = f"error {error:.2g} exceeds {tolerance:g}: " if math.isfinite(error) else ""
    count = f"{np.count_nonzero(wrong)} of {got.size} elements differ"
    return Comparison(
        name, error, tolerance, f"{size}{count}; at {list(at)} got {got[at]}, expected {want[at]}"
    )
