"""Sorts each line on one thread: by radix, a byte of the key at a time, or by counting if it is short."""

from ..codegen.arithmetic import convert
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.domain import volume
from ..loops.expr import Expr, Rewriter, apply, cast, nonneg
from ..loops.index import Index, IndexLike
from ..loops.nodes import Sort, Store
from .emitter import CpuEmitter

_KEY_BYTES = 4
_DIGITS = 256
_LONGEST_COUNTED = 32


def emit_sort(e: CpuEmitter, node: Sort) -> None:
    counts = e.scratch(_KEY_BYTES * _DIGITS, "i32")
    with e.shared_nest([loop for loop in node.variables if loop != node.axis], volume(node.variables) * 24):
        is_short = e.value(nonneg(_LONGEST_COUNTED - node.axis.extent))
        e.branch(is_short, lambda: _by_counting(e, node), lambda: _by_radix(e, node, counts))


def _position(e: CpuEmitter, value: Expr, extent: IndexLike) -> Index:
    """`value`, which is known to be below `extent`, as an index."""
    variable = e.variable("position", extent)
    e.known[variable] = convert(e, e.value(cast(value, "i64")), "index")
    return variable.index


def _put(e: CpuEmitter, node: Sort, store: Store, place: Expr, word: Expr) -> None:
    moved = store.rewritten(Rewriter({node.axis: _position(e, place, node.axis.extent)}))
    e.store(store.buffer, moved.address, e.value(word))


def _by_counting(e: CpuEmitter, node: Sort) -> list[Value]:
    other = e.variable("other", node.axis.extent)
    with e.loop(node.axis):
        word = e.wrap(e.value(node.store.value))
        is_before = cast(Rewriter({node.axis: other.index})(node.store.value) < word, "i32")
        (place,) = e.fold(
            other, [e.constant(0, "i32")], lambda count: [e.value(e.wrap(count[0]) + is_before)]
        )
        _put(e, node, node.store, e.wrap(place), word)
    return []


def _by_radix(e: CpuEmitter, node: Sort, counts: Buffer) -> list[Value]:
    def take_a_place(word: Expr, byte: int) -> Expr:
        digit = apply("shr", word, 32 + 8 * byte) & _DIGITS - 1
        counter = _position(e, digit, _DIGITS) + byte * _DIGITS
        place = e.wrap(e.load(counts, counter))
        e.store(counts, counter, e.value(place + 1))
        return place

    e.vectors(counts.numel, e.machine.lanes, lambda at: e.store(counts, at, e.constant(0, "i32")))
    with e.loop(node.axis):
        for byte in range(_KEY_BYTES):
            take_a_place(node.store.value, byte)

    each = e.variable("digit", _DIGITS)

    def to_starts(starts: list[Value]) -> list[Value]:
        places = [each.index + byte * _DIGITS for byte in range(_KEY_BYTES)]
        ends = [e.combine("add", start, e.load(counts, at)) for start, at in zip(starts, places, strict=True)]
        for start, at in zip(starts, places, strict=True):
            e.store(counts, at, start)
        return ends

    e.fold(each, [e.constant(0, "i32")] * _KEY_BYTES, to_starts)
    source = node.store.value
    for byte, target in enumerate([node.spare, node.store] * (_KEY_BYTES // 2)):
        with e.loop(node.axis):
            _put(e, node, target, take_a_place(source, byte), source)
        source = target.target
    return []
