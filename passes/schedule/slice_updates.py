"""An update that rewrites a whole tensor to change a slice of it -> a scatter of that slice. Exact.

This is what `cache[:, position] = row` becomes. Unless it is a copy from another tensor, the slice is
computed first, since it may read the old one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, Rewriter, conjuncts, load, substitute
from ..loops.index import ZERO, Apply, Index, Var, ceil_div, maximum, minimum
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Map, Node, Scatter, Store
from ..loops.program import Program
from ..step import Decline
from .inline import inline_into
from .phases import remove_dead_code

# Loops, and the element of the tensor that each of their points stands for.
_Region = tuple[tuple[Var, ...], tuple[Index, ...]]

_LEAST_SAVING = 4
_MOST_REGIONS = 4
_MOST_SPLICES = 16


def slice_updates(program: Program, backend: Backend, log: Log) -> None:
    old_of = {new: old for old, new in program.updates.items()}
    producers = program.producers()

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Map) or not _is_splice(node):
            return None
        if (old := old_of.get(node.writes[0])) is None or old.shape != node.writes[0].shape:
            return None
        node = _with_earlier_splices(node, producers)
        store = node.stores[0]
        regions = list(dict.fromkeys(_changed(old, (node.variables, store.indices), store.value)))
        changed = sum(volume(loops).example for loops, _ in regions)
        if not 0 < len(regions) <= _MOST_REGIONS or changed * _LEAST_SAVING > old.numel.example:
            return Decline("it changes too much of the tensor")
        return Replacement("slices", _scattered(node, old, regions))

    replace_nodes(program, log, rule)
    remove_dead_code(program)


def _is_splice(node: Node | None) -> bool:
    return isinstance(node, Map) and node.is_plain and node.stores[0].value.op == "guarded"


def _with_earlier_splices(node: Map, producers: Mapping[Buffer, Node]) -> Map:
    """A write through several views, or several writes, make one splice each."""

    def is_on_the_way(source: Map) -> bool:
        return _is_splice(source) or any(_is_splice(producers.get(buffer)) for buffer in source.reads)

    merged = replace(node)
    for _ in range(_MOST_SPLICES):
        sources = (producers.get(buffer) for buffer in merged.reads)
        if not (
            source := next(
                (s for s in sources if isinstance(s, Map) and s.is_plain and is_on_the_way(s)), None
            )
        ):
            break
        inline_into(merged, source)
    return merged


def _changed(old: Buffer, region: _Region, value: Expr) -> list[_Region]:
    """Parts of `region`, outside which `value` is what `old` already holds."""
    loops, indices = region
    parts: list[_Region] = []
    while value.op == "guarded":
        test, inside, value = value.args
        shorter, places = zip(*(narrowed(loop, test) for loop in loops), strict=True) if loops else ((), ())
        if shorter == loops:
            return [region]
        move = Rewriter(dict(zip(loops, places, strict=True)))
        parts += _changed(old, (shorter, tuple(map(move.index, indices))), move(inside))
    return parts if value is load(old, indices) else [region]


def narrowed(loop: Var, test: Expr) -> tuple[Var, Index]:
    """A loop over the values of `loop` that `test` can hold for, and `loop` in its terms."""
    for bound in (each.indices[0] for each in conjuncts(test) if each.op == "nonneg"):
        if (stepped := _stepped(loop, -bound)) is not None:
            fewer, place = stepped
            shorter, inside = narrowed(fewer, substitute(test, {loop: place}))
            return shorter, Rewriter({fewer: inside}).index(place)
    first, end = ZERO, loop.extent
    for bound in (each.indices[0] for each in conjuncts(test) if each.op == "nonneg"):
        if (bound - loop.index).is_size and not bound.is_size:
            first = maximum(first, loop.index - bound)
        elif (bound + loop.index).is_size and not bound.is_size:
            end = minimum(end, bound + loop.index + 1)
    shorter = Var(loop.name, maximum(end - first, 0))
    return shorter, first + shorter.index


def _stepped(loop: Var, gap: Index) -> tuple[Var, Index] | None:
    """The same for a `gap` that must be zero, if it is what a slice's step leaves of the loop."""
    if not isinstance(gap.atom, Apply) or gap.atom.function != "mod":
        return None
    position, step = gap.atom.operands
    if not step.static or (start := (loop.index - position).static) is None:
        return None
    first = start % step.static
    fewer = Var(loop.name, ceil_div(loop.extent - first, step))
    return fewer, fewer.index * step + first


def _scattered(node: Map, old: Buffer, regions: Sequence[_Region]) -> list[Node]:
    store = node.stores[0]
    target = Buffer(old.shape, old.dtype)
    copy = Map(node.variables, [Store(target, store.indices, load(old, store.indices))], origins=node.origins)
    slices: list[Node] = []
    scatters: list[Node] = []
    for number, (loops, indices) in enumerate(regions, 1):
        value = Rewriter(dict(zip(node.variables, indices, strict=True)))(store.value)
        if value.op != "load" or any(found.buffer is old for found in value.loads):
            part = Store(Buffer(extents_of(loops), old.dtype), indices_of(loops), value)
            slices.append(Map(loops, [part], origins=node.origins))
            value = part.target
        updated = store.buffer if number == len(regions) else Buffer(old.shape, old.dtype)
        updated.overwrites, target = target, updated
        scatters.append(Scatter(loops, Store(updated, indices, value), None, loops, origins=node.origins))
    return [*slices, copy, *scatters]


PASS = LoopPass("slice-updates", slice_updates, optional=True)
