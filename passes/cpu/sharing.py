"""How the threads divide a kernel's units of work.

Each workgroup takes its own run of units from the front, then helps its neighbours from the back of theirs,
so a thread that is slow or late holds up nothing. It then spins until the others have finished: IREE 3.14
puts a worker to sleep after 10 microseconds without work, and waking it takes longer than many a kernel. No
result depends on that wait, so it has a limit.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..codegen.arithmetic import convert, operation
from ..codegen.backend import THREADS
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import nonneg
from ..loops.index import ONE, ZERO, Index, IndexLike, Var, ceil_div, maximum, minimum
from .workgroup import WorkgroupEmitter

_MOST_WORKGROUPS = 256
# Each counter has two cache lines to itself, since processors fetch lines in pairs.
_WORDS_APART = 16
# The first word counts workgroups at work and, in its high half, those that have finished. Each of the
# others counts the pieces taken from the front of one run and, in its high half, from the back.
CLAIM_WORDS = (_MOST_WORKGROUPS + 1) * _WORDS_APART
_HIGH = 1 << 32

# In cycles, roughly: the least that is worth another thread, and the least that is worth a claim.
_LEAST_SHARE = 6_000
_LEAST_PIECE = 8_000
_RUNS_VISITED = 4
MOST_SPINS = 20_000


def workgroups_for(units: Index, cycles: Index) -> Index:
    most = minimum(THREADS.index, _MOST_WORKGROUPS)
    return maximum(minimum(minimum(units, cycles // _LEAST_SHARE), most), 1)


@contextmanager
def share(e: WorkgroupEmitter, unit: Var, cycles: Index) -> Iterator[None]:
    """A loop over this workgroup's part of `unit`. All of the units take about `cycles`."""
    count, own = e.workgroup_count, e.workgroup

    def edge(run: Index) -> Index:
        return e.size(run * unit.extent // count, 0)

    if (claims := e.site.claims) is None:
        with e.loop(unit, edge(own), edge(own + 1)):
            yield
        return
    piece = e.size(maximum(unit.extent * _LEAST_PIECE // maximum(cycles, 1), 1), 1, 1)
    _add(e, claims, ZERO, 1)
    visit = e.variable("visit", minimum(count, _RUNS_VISITED))
    with e.loop(visit):
        run = e.size((own + visit.index) % count, 0)
        first, end = edge(run), edge(run + 1)
        pieces, is_helping = ceil_div(end - first, piece), minimum(visit.index, 1)

        def claim() -> tuple[Value, Value]:
            front, back = _halves(e, _add(e, claims, word_of(run), 1 + is_helping * (_HIGH - 1)))
            number = front + is_helping * (pieces - 1 - back - front)
            return e.value(nonneg(pieces - 1 - front - back)), e.index(first + number * piece)

        with e.repeat(claim) as claimed:
            start = e.named(claimed, 0, 0)
            with e.loop(unit, start, minimum(start + piece, end)):
                yield
    _, finished = _halves(e, _add(e, claims, ZERO, _HIGH - 1))
    is_last = e.value(nonneg(finished + 1 - count))
    e.branch(is_last, lambda: _clear(e, claims), lambda: _await_others(e, claims))


def word_of(run: Index) -> Index:
    return (run + 1) * _WORDS_APART


def _add(e: WorkgroupEmitter, claims: Buffer, word: Index, amount: IndexLike) -> Value:
    return e.atomic("addi", claims, word, convert(e, e.index(amount), "i64"))


def _halves(e: WorkgroupEmitter, word: Value) -> tuple[Index, Index]:
    low = operation(e, "and", word, e.constant(_HIGH - 1, "i64"))
    high = operation(e, "shr", word, e.constant(32, "i64"))
    return e.named(convert(e, low, "index"), 0, 0), e.named(convert(e, high, "index"), 0, 0)


def _clear(e: WorkgroupEmitter, claims: Buffer) -> list[Value]:
    """Every kernel finds the counters at zero."""
    run, zero = e.variable("run", e.workgroup_count), e.constant(0, "i64")
    with e.nest([run]):
        e.store(claims, word_of(run.index), zero)
    e.atomic("assign", claims, ZERO, zero)
    return []


def _await_others(e: WorkgroupEmitter, claims: Buffer) -> list[Value]:
    spins = Buffer((ONE,), "i32", "local")
    e.store(spins, ZERO, e.constant(MOST_SPINS, "i32"))

    def is_worth_waiting() -> tuple[Value, Value]:
        at_work, _ = _halves(e, _add(e, claims, ZERO, 0))
        left = e.named(convert(e, e.load(spins, ZERO), "index"), 0, 0)
        return e.value(nonneg(minimum(at_work, left) - 1)), e.index(left - 1)

    with e.repeat(is_worth_waiting) as left:
        e.store(spins, ZERO, convert(e, left, "i32"))
        e.relax()
    return []
