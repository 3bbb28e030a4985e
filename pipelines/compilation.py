"""Takes a module through a target's list of passes, one at a time, and reports what each did."""

import gc
import sys
from collections import Counter
from collections.abc import Sequence

from iree.compiler import ir

from .._base.errors import UsageError
from .._base.report import PassSummary, Report, Rewrite
from ..passes.driver import run_pass
from ..passes.loops.control import is_director
from ..passes.loops.loop_pass import Log, LoopPass, PrecisionPass
from ..passes.loops.node_rules import Violation
from ..passes.loops.program import Program
from ..passes.loops.verifier import Sound, verify
from ..passes.rewrite import Emission, Lowering, Pass
from ..passes.schedule import choose_plans
from ..passes.step import Step
from . import backend, stages
from .given_plans import GivenPlans
from .target import Options, Target

# Expressions are rewritten recursively, and an unrolled window makes a deep one.
_RECURSION_LIMIT = 20_000
# Scheduling makes many small objects, and Python's default would search them for cycles again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def allow_large_programs() -> None:
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_LIMIT))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


class Compilation:
    """`code` is in the torch dialect, then a program for each function, and at last in the stream dialect.

    `after` is the furthest stage that it has been through. `verifies` checks the loop IR after each pass.
    Needs a current MLIR context.
    """

    def __init__(
        self,
        code: ir.Module | list[Program],
        target: Target,
        options: Options,
        after: str | None = None,
        *,
        verifies: bool = False,
    ) -> None:
        stages.check_skippable(options.skip, target.kind)
        self.code, self.target, self.options = code, target, options
        self.verifies = verifies
        self._sound: Sound = {}
        self.report = Report(target=target.name)
        self._passes = stages.passes_of(target.kind)
        self._done = 0 if after is None else stages.passes_until(after, target.kind)
        self._backend = backend(target, options)
        allow_large_programs()

    @property
    def after(self) -> str | None:
        return stages.stages_of(self.target.kind)[self._done - 1] if self._done else None

    @property
    def is_finished(self) -> bool:
        return self._done == len(self._passes)

    def remaining(self, until: str | None = None) -> list[Step]:
        """The passes still to run, but for those that are skipped."""
        end = None if until is None else stages.passes_until(until, self.target.kind)
        skip = self.options.skip
        if until is not None and until.removesuffix(":1") not in (
            stages.KERNELS,
            *stages.stages_of(self.target.kind),
        ):
            self.note_absent(until)
        return [s for s in self._passes[self._done : end] if s.name not in skip and s.part_of not in skip]

    def note_absent(self, name: str) -> None:
        self.report.notes.append(f"{self.target.kind} has no pass {name}: it leaves the IR as it is")

    def run(self, step: Step) -> None:
        """Runs any of the target's passes. One that is in the list twice counts as its next run."""
        entries = self._apply(step)
        if self.verifies and isinstance(self.code, list):
            _verify(self.code, step, self._sound)
        if step in self._passes[self._done :]:
            self._done = self._passes.index(step, self._done) + 1
        self._record(step, entries)

    def _apply(self, step: Step) -> Sequence[Rewrite]:
        code = self.code
        if self.is_finished:
            raise UsageError(f"{step.name} cannot run once the kernels have been emitted")
        if isinstance(code, list):
            if not isinstance(step, Emission):
                code = [program for program in code if not is_director(program)]
            if isinstance(step, LoopPass):
                logs = [Log(step.name, program.name) for program in code]
                is_given = step is choose_plans.PASS and (self.target.plans or self.target.defaults_from)
                given = GivenPlans(self._backend, self.target, self.options) if is_given else None
                for program, log in zip(code, logs, strict=True):
                    step.run(program, given or self._backend, log)
                self.report.notes += given.notes if given else []
                return [entry for log in logs for entry in log.entries]
            if isinstance(step, PrecisionPass):
                logs = [Log(step.name, program.name) for program in code]
                step.run(code, self.options.precision, self.options.keep_f32, logs, self.report)
                return [entry for log in logs for entry in log.entries]
            if not isinstance(step, Emission):
                raise UsageError(f"{step.name} takes the torch dialect, and this is the loop IR")
            self.code = step.run(code, self._backend, self.options.profile, self.report)
        elif isinstance(step, Pass):
            return run_pass(step, code)
        elif isinstance(step, Lowering):
            self.code = step.run(code)
        else:
            raise UsageError(f"{step.name} takes the loop IR: run lower-to-loops before it")
        return ()

    def _record(self, step: Step, entries: Sequence[Rewrite]) -> None:
        report = self.report
        applied = [entry for entry in entries if entry.reason is None]
        declined = [entry for entry in entries if entry.reason is not None]
        report.fused += applied if step.fuses else []
        # A pass that runs again considers again all that it declined.
        report.declined = [entry for entry in report.declined if entry.pass_name != step.name] + declined
        nodes = sum(len(program.nodes) for program in self.code) if isinstance(self.code, list) else None
        report.passes.append(
            PassSummary(step.name, dict(Counter(e.rule for e in applied)), len(declined), nodes)
        )


def _verify(programs: Sequence[Program], step: Step, sound: Sound) -> None:
    """A failure is no fault of the user's, so it is no fxkiln error: the worker reports it as a crash."""
    for program in programs:
        try:
            verify(program, sound)
        except Violation as broken:
            node = broken.node
            place = (
                f", in the {type(node).__name__} from {node.origins[0].location}"
                if node and node.origins
                else ""
            )
            raise Violation(f"{step.name} left @{program.name} invalid{place}: {broken}", node) from None
