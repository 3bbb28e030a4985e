"""Which keys a row of attention can see, as far as comparisons of positions decide that.

Each comparison that is monotonic in the key cuts the keys in two. The score is folded for every way in
which the cuts can fall, so it does not matter how a mask is made of them.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce

from ..loops import dtypes
from ..loops.expr import FALSE, TRUE, Expr, Rewriter, apply, cast, const, index_value, operands_first, select
from ..loops.index import ZERO, Apply, Index, Var, maximum, minimum, within
from ..loops.nodes import Attention, AttentionGradient

_MOST_CUTS = 6
# A mask that adds this or less, as the least f16 is, leaves a key no weight beside one that it spares.
_FAINT = -6e4
# A position from data is held within this, so that sums of a few cannot wrap.
_FARTHEST = 2**40

_Outcomes = dict["_Cut", bool]


@dataclass(frozen=True)
class Span:
    """The keys from `first` to before `end`: i64 expressions of (batch, m), in range or not."""

    first: Expr
    end: Expr


@dataclass(frozen=True)
class Visibility:
    seen: Span  # The other keys have no weight.
    clear: Span  # Here the score is `clear_score`, which makes none of the comparisons.
    clear_score: Expr
    # The mask is finite, so `seen` holds only for a row that has a clear key.
    is_faint: bool


@dataclass(frozen=True)
class _Cut:
    """`test` holds from the key `at` on if it `rises`, and otherwise before it."""

    test: Expr
    at: Expr
    rises: bool


def visibility(node: Attention) -> Visibility | None:
    """None unless positions hide some keys."""
    score = _with_plain_comparisons(node.score, node.key)
    cuts = _cuts(score, node.key)[:_MOST_CUTS]
    ways = [dict(zip(cuts, way, strict=True)) for way in itertools.product((True, False), repeat=len(cuts))]
    scores = [_folded(score, way) for way in ways]
    ceilings = [_ceiling(each) for each in scores]
    # A gradient's row may be a key, of which nothing says whether its queries have a clear key.
    is_faint = not isinstance(node, AttentionGradient) and any(-math.inf < c <= _FAINT for c in ceilings)
    is_faint = is_faint and not any(_may_mask(each, node.key) for each in scores)
    shown = [way for way, c in zip(ways, ceilings, strict=True) if c > (_FAINT if is_faint else -math.inf)]
    if not 0 < len(shown) < len(ways):
        return None
    clear = max(
        (_essential(score, way) for way in shown), key=lambda way: sum(node.m in c.at.variables for c in way)
    )
    return Visibility(_hull(shown, node.key), _hull([clear], node.key), _folded(score, clear), is_faint)


def compares_keys(value: Expr, key: Var) -> bool:
    return bool(_cuts(_with_plain_comparisons(value, key), key))


def _folded(score: Expr, way: _Outcomes) -> Expr:
    return Rewriter(exprs={cut.test: TRUE if holds else FALSE for cut, holds in way.items()})(score)


def _essential(score: Expr, way: _Outcomes) -> _Outcomes:
    """Without the cuts that the others make irrelevant."""
    for cut in list(way):
        rest = {other: holds for other, holds in way.items() if other is not cut}
        way = rest if _folded(score, rest) is _folded(score, way) else way
    return way


def _ceiling(score: Expr) -> float:
    """What a constant drags the score down to, if the rest of it is ordinary; otherwise infinity."""
    match score.op:
        case "const":
            return math.inf if math.isnan(score.detail) else float(score.detail)
        case "add":
            low, high = sorted(map(_ceiling, score.args))
            return low if high == math.inf or low == -math.inf else low + high
        case "sub" | "round_to":
            return _ceiling(score.args[0])
        case "select" | "guarded":
            return max(map(_ceiling, score.args[1:]))
        case "mul" | "div" if score.args[1].op == "const" and 0 < score.args[1].detail < math.inf:
            return float(_ceiling(score.args[0]) * score.args[1].detail ** (1 if score.op == "mul" else -1))
    return math.inf


def _may_mask(score: Expr, key: Var) -> bool:
    """Whether something besides the cuts could bring a clear key's score as low as a hidden one's."""
    return any(
        e.op in ("select", "guarded") or (e.op == "load" and key in e.variables)
        for e in operands_first([score])
    )


def _hull(ways: Iterable[_Outcomes], key: Var) -> Span:
    ways = list(ways)

    def side(is_lower: bool) -> Iterator[list[Expr]]:
        """The bounds of each way, unless another way has only some of them."""
        bounds = [[cut.at for cut, holds in way.items() if (cut.rises == holds) == is_lower] for way in ways]
        return (each for each in bounds if not any(set(other) < set(each) for other in bounds))

    firsts = [reduce(_greater, each or [index_value(0)]) for each in side(is_lower=True)]
    ends = [reduce(_lesser, each or [index_value(key.extent)]) for each in side(is_lower=False)]
    return Span(reduce(_lesser, firsts), reduce(_greater, ends))


def _lesser(a: Expr, b: Expr) -> Expr:
    x, y = _as_position(a), _as_position(b)
    return apply("min", a, b) if x is None or y is None else index_value(minimum(x, y))


def _greater(a: Expr, b: Expr) -> Expr:
    x, y = _as_position(a), _as_position(b)
    return apply("max", a, b) if x is None or y is None else index_value(maximum(x, y))


def _as_position(value: Expr) -> Index | None:
    if value.op == "const" and abs(value.detail) < 2**31:
        return ZERO + value.detail
    return value.indices[0] if value.op == "index" else None


def _with_plain_comparisons(score: Expr, key: Var) -> Expr:
    """An equality of positions, or a bound on their distance, becomes two inequalities."""
    plain = {}
    for test in operands_first([score]):
        if test.op not in ("eq", "ne", "lt", "le") or key not in test.variables:
            continue
        a, b = test.args
        if test.op in ("eq", "ne"):
            pair = [a <= b, b <= a]
        elif a.op == "abs":
            pair = [apply(test.op, side, b) for side in (a.args[0], -a.args[0])]
        elif b.op == "abs":
            pair = [apply("lt" if test.op == "le" else "le", side, a) for side in (b.args[0], -b.args[0])]
        else:
            continue
        if all(_cut(each, key) for each in pair):
            is_negated = test.op == "ne" or (test.op != "eq" and a.op != "abs")
            plain[test] = ~(pair[0] & pair[1]) if is_negated else pair[0] & pair[1]
    return Rewriter(exprs=plain)(score)


def _cuts(score: Expr, key: Var) -> list[_Cut]:
    # What is read under a guard may not be there to read outside it.
    tests = operands_first([score])
    protected = {found for e in tests if e.op == "guarded" for side in e.args[1:] for found in side.loads}
    protected = {found for found in protected if not _is_inside(found)}
    return [cut for test in tests if (cut := _cut(test, key)) and protected.isdisjoint(cut.at.loads)]


def _is_inside(found: Expr) -> bool:
    return all(within(index, size) for index, size in zip(found.indices, found.buffer.shape, strict=True))


def _cut(test: Expr, key: Var) -> _Cut | None:
    if key not in test.variables or test.op not in ("nonneg", "lt", "le"):
        return None
    position, offset = (test.indices[0], index_value(0)) if test.op == "nonneg" else (ZERO, index_value(0))
    for side, sign in zip(test.args, (-1, 1), strict=False):
        if (parts := _split(side, key)) is None:
            return None
        data = parts[1] if parts[1].op == "index" else _held(parts[1])
        position, offset = position + parts[0] * sign, offset + data if sign > 0 else offset - data
    position -= test.op == "lt"
    return _solved(test, position, offset, key)


def _held(value: Expr) -> Expr:
    if value.op == "const":
        return const(max(min(value.detail, _FARTHEST), -_FARTHEST), "i64")
    return apply("max", apply("min", value, _FARTHEST), -_FARTHEST)


def _split(value: Expr, key: Var) -> tuple[Index, Expr] | None:
    """A whole number as an index, plus an i64 that the key has no part in."""
    zero = index_value(0)
    if value.op == "index":
        return value.indices[0], zero
    if dtypes.is_float(value.dtype) and value.op == "const":
        is_whole = abs(value.detail) < 2**24 and value.detail % 1 == 0
        return (ZERO + int(value.detail), zero) if is_whole else None
    if value.dtype not in ("i64", "i32", "f32", "f64"):
        return None
    if value.op == "cast" and value.args[0].op == "index" and _is_exact(value):
        return value.args[0].indices[0], zero
    if value.op in ("add", "sub") and (value.dtype != "i32" or not value.loads):
        left, right = (_split(arg, key) for arg in value.args)
        if left is None or right is None:
            return None
        return left[0] + right[0] * (1 if value.op == "add" else -1), apply(value.op, left[1], right[1])
    return None if key in value.variables or dtypes.is_float(value.dtype) else (ZERO, cast(value, "i64"))


def _is_exact(conversion: Expr) -> bool:
    """With room for a few sums. A dynamic length is taken to stay below that in f32, at four million."""
    bounds = conversion.args[0].indices[0].bounds
    most = 2**22 if conversion.dtype == "f32" else 2**29
    return bounds is not None and all(abs(bound.example) < most for bound in bounds)


def _solved(test: Expr, position: Index, offset: Expr, key: Var, is_flipped: bool = False) -> _Cut | None:
    """The cut at position + offset >= 0."""
    moving = [term for term in position.terms if any(key in atom.variables for atom in term)]
    if len(moving) != 1 or len(moving[0]) != 1:
        return None
    (atom,), step = moving[0], position.terms[moving[0]]
    rest = index_value(position - atom.index * step) + offset
    # The least value of the atom at which the test holds, or at which it no longer does.
    least = 0 - _floored(rest, step) if step > 0 else _floored(rest, -step) + 1
    is_flipped ^= step < 0
    if atom == key:
        return _Cut(test, least, not is_flipped)
    if isinstance(atom, Apply) and atom.function == "div" and (divisor := atom.operands[1].static):
        return _solved(test, atom.operands[0], 0 - least * divisor, key, is_flipped)
    return None


def _floored(value: Expr, divisor: int) -> Expr:
    if (position := _as_position(value)) is not None:
        return index_value(position // divisor)
    return value if divisor == 1 else select(value < 0, value - (divisor - 1), value) / divisor
