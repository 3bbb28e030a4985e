"""A sort of a few long lines -> a radix sort whose every step is shared out, by parts of the line. Exact.

For each digit, the parts count their words, a scan gives each part its places, and the parts deal them out.
"""

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, volume
from ..loops.expr import Expr, apply, cast, const, guarded, load, lookup, nonneg, substitute
from ..loops.index import ZERO, Var, as_index, ceil_div
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Map, Node, Scan, Scatter, Sort, Store
from ..loops.program import Program
from ..loops.stepwise import Deal
from ..step import Decline

_KEY_BITS = 32
# The bits of a digit, the length of a part, which one thread takes, and the shortest line that is split.
_ON_A_CPU, _ON_A_GPU = (8, 2**14, 2**17), (4, 64, 2**14)


def split_sorts(program: Program, backend: Backend, log: Log) -> None:
    bits, part, shortest = _ON_A_CPU if backend.device == "local" else _ON_A_GPU

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Sort) or node.at_load or node.axis.extent.example < shortest:
            return None
        *lines, axis = node.variables
        if axis != node.axis or node.store.indices != indices_of(node.variables):
            return Decline("it does not sort along the last axis of its result")
        if 2 * volume(lines).example >= backend.parallelism:
            return Decline("it has enough lines to keep the device busy")
        steps: list[Node] = []
        words = node.store.value
        for shift in range(_KEY_BITS, 2 * _KEY_BITS, bits):
            is_last = shift + bits == 2 * _KEY_BITS
            target = node.store.buffer if is_last else _row_major(node.variables, "u64")
            steps += _by_digit(node, words, target, shift, bits, part)
            words = load(target, node.store.indices)
        for step in steps:
            step.origins = node.origins
        return Replacement("parts", steps)

    replace_nodes(program, log, rule)


def _row_major(loops: tuple[Var, ...], dtype: str, overwrites: Buffer | None = None) -> Buffer:
    return Buffer(extents_of(loops), dtype, order=tuple(range(len(loops))), overwrites=overwrites)


def _by_digit(node: Sort, words: Expr, target: Buffer, shift: int, bits: int, length: int) -> list[Node]:
    *lines, axis = node.variables
    part, step, digit = Var("part", ceil_div(axis.extent, length)), Var("step", length), Var("digit", 2**bits)
    parts, cells, line = (*lines, part), (*lines, part, digit), indices_of(lines)
    place = part.index * length + step.index
    inside = nonneg(axis.extent - 1 - place)
    word = guarded(inside, substitute(words, {axis: place}), 0)
    own = (*line, part.index, lookup(cast(apply("shr", word, shift) & 2**bits - 1, "i64"), as_index(2**bits)))

    zeros = Store(_row_major(cells, "i32"), indices_of(cells), const(0, "i32"))
    counts = Store(_row_major(cells, "i32", zeros.buffer), own, cast(inside, "i32"))
    rank = Var("rank", digit.extent * part.extent)
    ranked = (*line, rank.index % part.extent, rank.index // part.extent)
    ends = Store(_row_major(cells, "i32"), ranked, load(counts.buffer, ranked))
    counter = Store(_row_major(cells, "i32", ends.buffer), own, const(0, "i32"))
    return [
        Map(cells, [zeros]),
        Scatter((*parts, step), counts, "add", parts),
        Scan((*lines, rank), rank, ends, "add"),
        Deal(parts, step, inside, counter, Store(target, (*line, ZERO), word)),
    ]


PASS = LoopPass("split-sorts", split_sorts, optional=True)
