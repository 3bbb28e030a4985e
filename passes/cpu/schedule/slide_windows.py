"""A depthwise convolution, or one of narrow groups -> a Sliding node, whose lanes are channels.

The terms are summed in another order, and those of the padding are left out.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of, split_loops, volume
from ...loops.expr import TRUE, Expr, Rewriter, guarded, load, slot, substitute, walk
from ...loops.index import ONE, Var, unflatten
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Map, Node, Reduce, Store
from ...loops.program import Program
from ...schedule.phases import hoist_if_constant, remove_dead_code
from ...schedule.slice_updates import narrowed
from ...schedule.unroll_reductions import can_unroll, is_weighted_window, unrolled
from ...step import Decline
from ..backend import CpuBackend
from ..machine import Machine
from ..packing import runs_along
from ..sliding import Sliding, pads_with_zeros

_LONGEST_LINE = 63
_FEWEST_CHANNELS = 4


@dataclass
class _Convolution:
    """The parts of a Sliding node, with a loop for each axis of the image."""

    places: Sequence[Var]
    channel: Var
    turn: Var
    taps: Sequence[Var]
    source: Expr
    weight: Expr
    store: Store


def slide_windows(program: Program, backend: CpuBackend, log: Log) -> None:
    producers = program.producers()

    def rule(node: Node) -> Replacement | Decline | None:
        if isinstance(node, Reduce) and is_weighted_window(node):
            outcome = _depthwise(node)
            if isinstance(outcome, Decline) and can_unroll(node):
                return Replacement("unrolled", [unrolled(node)])
            return outcome
        if type(node) is Contraction and node.is_convolution and node.batch.extent != 1 and not node.at_load:
            return _narrow_groups(node, backend.machine, producers)
        return None

    replace_nodes(program, log, rule)
    remove_dead_code(program)


def _depthwise(node: Reduce) -> Replacement | Decline:
    source, weight = node.store.value.args
    own = [loop for loop in node.variables if loop in weight.variables]
    places = [loop for loop in node.variables if loop not in own and loop.extent != 1]
    if node.at_load or len(own) != 1 or own[0].extent.example < _FEWEST_CHANNELS or not places:
        return Decline("it has too few channels or places, or runs only at load")
    (channel,) = own
    copies: list[Node] = []
    if not runs_along(source, channel):
        if can_unroll(node) and runs_along(source, places[-1]):
            return Decline("its places lie side by side already")
        # Where the channels are padded or joined, only a guard keeps a load in bounds.
        is_guarded = any(x.op == "guarded" and channel in x.args[0].variables for x in walk([source]))
        for found in source.loads:
            if is_guarded or (copy := _channels_last(found, channel)) is None:
                return Decline("its channels cannot be laid side by side")
            copies.append(replace(copy[0], origins=node.origins))
            source = Rewriter(exprs={found: copy[1]})(source)
    store = replace(node.store, value=slot("result", source.dtype))
    whole = _Convolution(places, channel, Var("turn", ONE), node.reduced, source, weight, store)
    sliding = _sliding(whole, node)
    return sliding if isinstance(sliding, Decline) else Replacement("depthwise", [*copies, sliding])


def _channels_last(found: Expr, channel: Var) -> tuple[Map, Expr] | None:
    """A copy of what `found` loads in which the channels lie side by side, and the same load from that."""
    axes = [axis for axis, index in enumerate(found.indices) if channel in index.variables]
    if len(axes) != 1 or found.indices[axes[0]].variables != {channel} or found.children:
        return None
    (axis,), buffer = axes, found.buffer
    loops = tuple(channel if n == axis else Var(f"a{n}", size) for n, size in enumerate(buffer.shape))
    order = (*(n for n in buffer.order or range(len(loops)) if n != axis), axis)
    copy = Buffer(extents_of(loops), buffer.dtype, order=order)
    read = [found.indices[axis] if loop == channel else loop.index for loop in loops]
    again = [channel.index if n == axis else index for n, index in enumerate(found.indices)]
    return Map(loops, [Store(copy, indices_of(loops), load(buffer, read))]), load(copy, again)


def _narrow_groups(
    node: Contraction, machine: Machine, producers: Mapping[Buffer, Node]
) -> Replacement | Decline:
    *taps, depth = node.k
    width = node.n.extent.static
    if width is None or width > machine.lanes_of(node.dtype) // 2:
        return Decline("a group fills most of a vector")
    if depth.extent != width or len(node.stores) != 1 or node.m.extent == 1:
        return Decline("its groups have more or fewer filters than channels, or it has one place")
    channel, turn = Var("c", node.batch.extent * width), Var("turn", width)
    places, split = split_loops([node.m], node.stores[0].indices)
    group, member = channel.index // width, channel.index % width
    at = Rewriter(split | {node.batch: group, depth: member, node.n: member})
    ahead, source = _without_padding(at(node.lhs), producers)
    if not runs_along(source, channel):
        return Decline("its channels do not lie side by side")
    loops = (turn, *taps, channel)
    summed_for = (channel.index + width - 1 - turn.index) % width
    weights = Store(
        Buffer(extents_of(loops), node.dtype, order=tuple(range(len(loops)))),
        indices_of(loops),
        substitute(node.rhs, {node.batch: group, depth: member, node.n: summed_for}),
    )
    packing = Map(loops, [weights], origins=node.origins)
    hoist_if_constant(packing)
    whole = _Convolution(places, channel, turn, taps, source, weights.target, node.stores[0].rewritten(at))
    sliding = _sliding(whole, node)
    return sliding if isinstance(sliding, Decline) else Replacement("groups", [*ahead, packing, sliding])


def _without_padding(found: Expr, producers: Mapping[Buffer, Node]) -> tuple[list[Node], Expr]:
    """If `found` loads from a padded copy: what is left of the node that makes it, and a guarded load."""
    padding = producers.get(found.buffer) if found.op == "load" else None
    if not isinstance(padding, Map) or not padding.is_plain or padding.at_load:
        return [], found
    value, buffer = padding.stores[0].value, found.buffer
    if not pads_with_zeros(value):
        return [], found
    test, inner, _ = value.args
    read = Rewriter(dict(zip(padding.variables, found.indices, strict=True)))
    if inner.op == "load":
        return [], read(value)
    loops, places = zip(*(narrowed(loop, test) for loop in padding.variables), strict=True)
    move = Rewriter(dict(zip(padding.variables, places, strict=True)))
    if move(test) is not TRUE:
        return [], found
    store = Store(Buffer(extents_of(loops), buffer.dtype, order=buffer.order), indices_of(loops), move(inner))
    inside = [
        old.index - (place - new.index)
        for old, place, new in zip(padding.variables, places, loops, strict=True)
    ]
    return [Map(loops, [store], origins=padding.origins)], read(guarded(test, load(store.buffer, inside), 0))


def _sliding(whole: _Convolution, origin: Node) -> Sliding | Decline:
    *outer, place = whole.places
    taps = [tap for tap in whole.taps if tap.extent != 1]
    source = whole.source
    # The tap that goes with the last place is the one that neighbouring windows share inputs along.
    along = [
        tap for tap in taps if any({place, tap} <= i.variables for x in source.loads for i in x.indices)
    ][-1:] or [Var("tap", ONE)]
    if (along[0].extent.static or _LONGEST_LINE + 1) > _LONGEST_LINE:
        return Decline(f"a line of its window is dynamic, or has more than {_LONGEST_LINE} taps")
    ordered = (*(tap for tap in taps if tap not in along), *along)
    batch, m, n = Var("line", volume(outer)), Var("place", place.extent), Var("channel", whole.channel.extent)
    at = Rewriter(
        dict(zip(outer, unflatten(batch.index, extents_of(outer)), strict=True))
        | {place: m.index, whole.channel: n.index}
    )
    return Sliding(
        *(batch, m, n, source.dtype, [whole.store.rewritten(at)], whole.turn, ordered),
        *map(at, (source, whole.weight)),
        origins=origin.origins,
    )


PASS = LoopPass("slide-windows", slide_windows, optional=True)
