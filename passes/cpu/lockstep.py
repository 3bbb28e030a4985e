"""How threads share the nodes of a loop that runs inside one kernel.

Nothing promises that workgroups run at the same time, so no barrier will do. The first one leads: it
announces each phase, takes its own run of units and any that no other has claimed, and waits only for runs
that are under way. Each of the others helps with one run, and leaves if it is kept waiting.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.expr import nonneg
from ..loops.index import ONE, ZERO, Index, IndexLike, minimum
from .sharing import MOST_SPINS, word_of
from .workgroup import WorkgroupEmitter

# The first run is never claimed, so its word holds the phase. A run's second line says when it was done.
_PHASE = word_of(ZERO)
_DONE = 8


class Lockstep:
    def __init__(self, e: WorkgroupEmitter, counters: Buffer) -> None:
        self._e, self._counters = e, counters
        self.leads = nonneg(-e.workgroup)
        self._patience = Buffer((ONE,), "i32", "local")
        self._set_patience(MOST_SPINS)

    def _set_patience(self, spins: IndexLike) -> None:
        self._e.store(self._patience, ZERO, convert(self._e, self._e.index(spins), "i32"))

    def _atomic(self, kind: str, word: Index, operand: IndexLike) -> Index:
        e = self._e
        old = e.atomic(kind, self._counters, word, convert(e, e.index(operand), "i64"))
        return e.named(convert(e, old, "index"), 0, 0)

    @contextmanager
    def begun(self, phase: Index) -> Iterator[None]:
        """Phases count up from 1. What is read inside is settled, unless every claim in `runs` then fails."""
        e = self._e
        (has_begun,) = e.branch(
            e.value(self.leads), lambda: self._announce(phase), lambda: self._await(phase)
        )
        with e.when(has_begun):
            yield

    @contextmanager
    def runs(self, phase: Index) -> Iterator[Index]:
        """A loop over the runs that this workgroup gets, of a phase that has begun."""
        e = self._e
        visit = e.variable("visit", e.workgroup_count - minimum(e.workgroup, 1) * (e.workgroup_count - 1))
        with e.loop(visit):
            run = e.size(e.workgroup + visit.index, 0)
            is_first = e.value(nonneg(-run))
            (is_mine,) = e.branch(
                is_first, lambda: [is_first], lambda: [self._is_before(phase, "maxs", word_of(run), phase)]
            )
            with e.when(is_mine):
                yield run
                self._atomic("maxs", word_of(run) + _DONE, phase)
        other = e.variable("other", e.workgroup_count)
        with e.when(e.value(self.leads)), e.loop(other, 1):
            done = word_of(other.index) + _DONE
            with e.repeat(lambda: (self._is_before(phase, "addi", done, 0), e.constant(0))):
                e.relax()

    def _is_before(self, phase: Index, kind: str, word: Index, operand: IndexLike) -> Value:
        return self._e.value(nonneg(phase - 1 - self._atomic(kind, word, operand)))

    def _announce(self, phase: Index) -> list[Value]:
        self._atomic("assign", _PHASE, phase)
        return [self._e.constant(True, "bool")]

    def _await(self, phase: Index) -> list[Value]:
        e = self._e

        def patience() -> Index:
            return e.named(convert(e, e.load(self._patience, ZERO), "index"), 0, 0)

        def is_worth_waiting() -> tuple[Value, Value]:
            left = patience()
            has_some = e.value(nonneg(left - 1))
            (waits,) = e.branch(
                has_some, lambda: [self._is_before(phase, "addi", _PHASE, 0)], lambda: [has_some]
            )
            return waits, e.index(left - 1)

        with e.repeat(is_worth_waiting) as left:
            e.store(self._patience, ZERO, convert(e, left, "i32"))
            e.relax()
        has_begun = minimum(patience(), 1)
        self._set_patience(has_begun * MOST_SPINS)
        return [e.value(nonneg(has_begun - 1))]

    def leave(self) -> None:
        """The last to do so clears the counters, since every kernel must find them at zero."""
        e = self._e
        is_last = operation(e, "eq", e.index(self._atomic("addi", ZERO, 1) + 1), e.index(e.workgroup_count))
        run = e.variable("run", e.workgroup_count)
        with e.when(is_last):
            with e.loop(run):
                for word in (word_of(run.index), word_of(run.index) + _DONE):
                    e.store(self._counters, word, e.constant(0, "i64"))
            self._atomic("assign", ZERO, 0)
