"""The tiles of keys that a workgroup of attention visits, and those of them that need no mask."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..codegen.arithmetic import operation
from ..codegen.writer import Value
from ..loops.expr import FALSE, Expr, apply, cast, index_value, nonneg, substitute
from ..loops.index import ZERO, Apply, Index, IndexLike, Var, ceil_div, maximum, minimum
from ..loops.nodes import Attention
from ..schedule.visibility import visibility
from .emitter import GpuEmitter
from .exchange import reduce_across


@dataclass(frozen=True)
class KeyRange:
    """Counted in tiles of `keys`, and the same in every thread.

    The workgroup visits those from `first` to before `end`, which may be none. One from `clear_first` to
    before `clear_end` lies wholly within the keys, and has `clear_score` as its score.
    """

    keys: int
    count: Index
    first: Index
    end: Index
    clear_first: Index
    clear_end: Index
    clear_score: Expr

    def is_clear(self, tile: Index) -> Expr:
        if self.clear_end == 0:
            return FALSE
        return nonneg(tile - self.clear_first) & nonneg(self.clear_end - 1 - tile)


def key_range(
    g: GpuEmitter,
    node: Attention,
    corner: tuple[Index, Index],
    shape: tuple[int, int],
    is_alone: bool = False,
) -> KeyRange:
    """`corner` is the batch and the first row. Whole subgroups must get here, unless `is_alone`."""
    (batch, _), (rows, keys), length = corner, shape, node.key.extent
    count = ceil_div(length, keys)
    first, end, clear_first, clear_end, score = ZERO, count, ZERO, length // keys, node.score
    if (found := visibility(node)) is not None:
        lanes = 1 if is_alone else g.device.subgroup
        bounds = [(found.clear.first, "max"), (found.clear.end, "min")]
        if node.skips_hidden:
            bounds += [(found.seen.first, "min"), (found.seen.end, "max")]
        if node.skips_hidden and found.is_faint:
            inside = apply("min", found.clear.end, index_value(length)) - apply("max", found.clear.first, 0)
            bounds.append((inside, "min"))
        low, high, *seen = _over_rows(g, node, corner, rows, lanes, bounds)
        clear_first, clear_end, score = ceil_div(low, keys), high // keys, found.clear_score
        if seen:
            # Under a finite mask, a row with no clear key shares its weight among all the others.
            margin = (1 - minimum(seen[2], 1)) * length if found.is_faint else ZERO
            first, end = maximum(seen[0] - margin, 0) // keys, ceil_div(maximum(seen[1], margin), keys)
    if node.parts > 1:
        visited = g.let("tiles", maximum(end - first, 0), count + 1)
        first, end = [first + visited * (batch % node.parts + step) // node.parts for step in (0, 1)]

    def named(tile: Index) -> Index:
        return tile if tile.is_size else g.let("tile", tile, count + 1)

    return KeyRange(keys, count, named(first), named(end), named(clear_first), named(clear_end), score)


def has_rising_work(node: Attention) -> bool:
    """Whether later rows visit more keys, as under a causal mask."""
    found = visibility(node) if node.skips_hidden else None
    return found is not None and _direction(found.seen.end, node.m) == 1


def _over_rows(
    g: GpuEmitter,
    node: Attention,
    corner: tuple[Index, Index],
    rows: int,
    lanes: int,
    bounds: Sequence[tuple[Expr, str]],
) -> list[Index]:
    """The min or the max of each bound, as a place among the keys."""
    length, (batch, first_row) = node.key.extent, corner

    def at(bound: Expr, row: IndexLike) -> Value:
        bound = substitute(bound, {node.batch: batch, node.m: minimum(first_row + row, node.m.extent - 1)})
        if bound.op == "index":
            return g.index(maximum(minimum(bound.indices[0], length), 0))
        return g.value(cast(apply("max", apply("min", bound, index_value(length)), 0), "i32"))

    # Those that are not monotonic in the row are tried at every one.
    searched = [(bound, reduction) for bound, reduction in bounds if _direction(bound, node.m) is None]
    turn = g.variable("turn", ceil_div(minimum(node.m.extent, rows), lanes))

    def widen(so_far: list[Value]) -> list[Value]:
        row = minimum(turn.index * lanes + g.thread % lanes, rows - 1)
        return [
            operation(g, each[1], old, at(each[0], row)) for each, old in zip(searched, so_far, strict=True)
        ]

    found = g.fold(turn, [at(bound, 0) for bound, _ in searched], widen) if searched else []

    def extreme(bound: Expr, reduction: str) -> Index:
        if bound.op == "const" or (bound.op == "index" and bound.indices[0].is_size):
            place = bound.indices[0] if bound.indices else min(max(bound.detail, 0), 2**31 - 1)
            return maximum(minimum(place, length), 0)
        if (direction := _direction(bound, node.m)) is None:
            (value,) = reduce_across(g, reduction, [found[searched.index((bound, reduction))]], lanes)
        else:
            value = at(bound, (rows - 1) * ((direction > 0) == (reduction == "max")))
        g.known[variable := g.variable("key", length + 1)] = value
        return variable.index

    return [extreme(*each) for each in bounds]


def _direction(value: Expr | Index, row: Var) -> int | None:
    """As the row rises: 1 if it never falls, -1 if it never rises, 0 if it stays, and otherwise None."""
    if row not in value.variables:
        return 0
    parts: list[tuple[Expr | Index, int]]
    if isinstance(value, Expr):
        if value.op not in ("index", "add", "sub", "min", "max"):
            return None
        parts = [
            *zip(value.args, (1, -1 if value.op == "sub" else 1), strict=False),
            *((i, 1) for i in value.indices),
        ]
    elif value.atom is None:
        moving = {term: c for term, c in value.terms.items() if any(row in atom.variables for atom in term)}
        if any(len(term) > 1 for term in moving):
            return None
        parts = [(term[0].index, 1 if factor > 0 else -1) for term, factor in moving.items()]
    elif isinstance(atom := value.atom, Apply):
        if atom.function == "mod" or (atom.function == "div" and row in atom.operands[1].variables):
            return None
        parts = [(operand, 1) for operand in atom.operands]
    else:
        return 1 if atom == row else None
    found = {None if (each := _direction(part, row)) is None else each * sign for part, sign in parts} - {0}
    return found.pop() if len(found) == 1 else None
