"""A product's operand as lines along the depth, for what is computed from it ahead of the product."""

from collections.abc import Sequence
from typing import NamedTuple

from .buffer import Buffer
from .domain import extents_of, indices_of, variables_for
from .expr import Expr, Rewriter, cast, load, substitute, walk
from .index import Index, Var
from .nodes import Map, Node, Store


class Lines(NamedTuple):
    """Values over loops, the last of which runs along the depth. Products share what has equal lines."""

    variables: tuple[Var, ...]
    value: Expr


def by_row(operand: Expr, loops: Sequence[Var]) -> tuple[Lines, list[Index]]:
    """The lines, and the element of them that `operand` is."""
    loops = [*(loop for loop in loops[:-1] if loop in operand.variables), loops[-1]]
    variables = variables_for(extents_of(loops))
    value = substitute(operand, dict(zip(loops, indices_of(variables), strict=True)))
    return Lines(variables, value), list(indices_of(loops))


def by_pixel(operand: Expr, k: Sequence[Var]) -> tuple[Lines, list[Index]] | None:
    """Windows overlap, so their lines are those of the image that they slide over."""
    *taps, channel = k
    if all(tap.extent == 1 for tap in taps) or len(operand.loads) != 1:
        return None
    (read,) = operand.loads
    own = [axis for axis, index in enumerate(read.indices) if channel in index.variables]
    if len(own) != 1 or depends_on_place(operand):
        return None
    (axis,) = own
    part = (read.indices[axis] - channel.index) // channel.extent
    if read.indices[axis] != part * channel.extent + channel.index or channel in part.variables:
        return None
    others = [each for each in read.buffer.order or range(len(read.indices)) if each != axis]
    parts = read.buffer.shape[axis] // channel.extent
    variables = variables_for([*(read.buffer.shape[each] for each in others), parts, channel.extent])
    places = dict(zip(others, indices_of(variables), strict=False))
    places[axis] = variables[-2].index * channel.extent + variables[-1].index
    value = Rewriter(exprs={read: load(read.buffer, [places[each] for each in sorted(places)])})(operand)
    return Lines(variables, value), [*(read.indices[each] for each in others), part, channel.index]


def store_lines(lines: Lines, dtype: str, made: dict[Lines, Buffer], reader: Node) -> list[Node]:
    """The nest that fills `made[lines]`, unless an earlier reader had one."""
    if lines in made:
        return []
    made[lines] = Buffer(extents_of(lines.variables), dtype, order=tuple(range(len(lines.variables))))
    store = Store(made[lines], indices_of(lines.variables), cast(lines.value, dtype))
    return [Map(lines.variables, [store], origins=reader.origins[:1])]


def depends_on_place(value: Expr) -> bool:
    """Whether it uses an index for more than a load."""
    return any(each.op in ("index", "nonneg") for each in walk([value]))
