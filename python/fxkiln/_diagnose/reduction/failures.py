"""The kinds of failure that a graph is shrunk by, and when a smaller graph has the same one."""

import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import safetensors.torch

from ..._base.errors import CallError, CompileError, DeviceError, Error, UnsupportedOpError, UsageError
from ..._graph import stepping
from ..._graph.graph import Graph
from ..._sources.dumps import read_text
from ..._sources.dumps.writing import dump
from ..._sources.dumps.writing.case import Case
from .. import locate, nonfinite
from ..trial import Judge, TrialCompiler, call

_LOCATION = re.compile(r"loc\(.*?\)+|\S*/\S*|\S*:\d+(:\d+)?:?|%\w+|0x\w+|\d+")
_FRAME = re.compile(r'File "[^"]*?([^"/]+)", line (\d+)')


class Failure(Protocol):
    @property
    def description(self) -> str: ...

    @property
    def suspect(self) -> str | None:
        """The name of a node of the source that is likely to be needed."""

    def remains_in(self, case: Case) -> bool: ...


def reread(case: Case) -> tuple[Graph, list[Any]]:
    """The case as a user gets it from its dump, and a value for each placeholder."""
    graph = read_text(dump.text(case), dump.weight_values(case) or None, name="reduced")
    return graph, stepping.placeholder_values(graph, list(dump.input_values(case).values()), {})


@dataclass(frozen=True)
class Mismatch:
    """A smaller graph must also be cured as the first was, or else any noisy intermediate would do."""

    builder: TrialCompiler
    whole: Judge
    description = "a mismatch with eager"

    @cached_property
    def fault(self) -> locate.Fault:
        return locate.locate(self.whole, self.builder, confirm=False)

    @property
    def suspect(self) -> str | None:
        return self.fault.origin.node if self.fault.origin else None

    def remains_in(self, case: Case) -> bool:
        try:
            graph, values = reread(case)
            judge = Judge(graph, values, self.whole.tolerance)
            mine = judge(self.builder.run(graph, values))
            if all(each.ok for each in mine):
                return False
            if self.fault.cure:
                control = judge(self.builder.run(graph, values, self.fault.cure))
            else:
                control = judge(judge.finish_in_eager(wide=self.fault.pass_name == locate.DECOMPOSITION))
        except Error as error:
            _discard_reproducer(error)
            return False
        is_cured = bool(self.fault.cure) or self.fault.pass_name == locate.KERNELS
        return any(not a.ok and b.ok == is_cured for a, b in zip(mine, control, strict=True))


@dataclass(frozen=True)
class NonFinite:
    suspect: str

    @property
    def description(self) -> str:
        return f"values that are not finite at {self.suspect}"

    def remains_in(self, case: Case) -> bool:
        try:
            first = nonfinite.scan(*reread(case), advise=False).first
        except Error:
            return False
        same = (dump.name_of(case, n) for n in case.operations if stepping.origin(n).node == self.suspect)
        return first is not None and first.origin.node in same


@dataclass(frozen=True)
class Raises:
    """An error from the compiler or, if `runs`, from the device."""

    builder: TrialCompiler
    error: Error
    runs: bool
    suspect = None

    @property
    def description(self) -> str:
        return _gist(self.error)[0]

    def remains_in(self, case: Case) -> bool:
        try:
            graph, values = reread(case)
            self.builder.run(graph, values) if self.runs else self.builder.compile(graph, values)
        except Error as error:
            _discard_reproducer(error)
            if isinstance(error, UnsupportedOpError) and isinstance(self.error, UnsupportedOpError):
                return self.error.ops[0].name in [op.name for op in error.ops]
            return type(error) is type(self.error) and _gist(error)[1] == _gist(self.error)[1]
        return False


def _gist(error: Error) -> tuple[str, tuple[Any, ...]]:
    """A line for the user, and what identifies the error apart from names, sizes and places."""
    lines = str(error).splitlines()
    place = next((line.strip() for line in lines if line.startswith("  stage: ")), "")
    frames = _FRAME.findall(str(error))
    if any(line.startswith("  raised at: ") for line in lines):
        message = lines[0]
        identity = message.partition(":")[0], frames[-1:]
    else:
        message = next((line for line in lines if "error: " in line), lines[0])
        identity = _LOCATION.sub("", message), frames[:1]
    return f"{message[:200]} ({place})" if place else message[:200], (place, *identity)


def _discard_reproducer(error: Error) -> None:
    if error.reproducer:
        shutil.rmtree(error.reproducer, ignore_errors=True)


class Command:
    """The user's test, which must keep the exit status that it has on the whole graph."""

    suspect = None

    def __init__(self, command: str, whole: Case) -> None:
        self._command = command
        self._status, output = self._run(whole)
        if self._status in (126, 127):
            raise UsageError(f"cannot run the test command: {output}")
        if self._status == 0 and self.remains_in(whole.keeping([])):
            raise UsageError("there is nothing to reduce: the test command succeeds, even on an empty graph")
        self.description = f"exit status {self._status} of the test command"

    def _run(self, case: Case) -> tuple[int, str]:
        with tempfile.TemporaryDirectory(prefix="fxkiln-reduce-") as directory:
            files = dump.Files(Path(directory, "candidate.txt"))
            dump.save(case, files)
            line = fill_in(self._command, files)
            if "{weights}" in self._command and not files.weights.exists():
                safetensors.torch.save_file({}, files.weights)
            done = subprocess.run(
                line, shell=True, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        return done.returncode, done.stderr.strip()[-400:]

    def remains_in(self, case: Case) -> bool:
        try:
            reread(case)
        except Error:
            return False
        return self._run(case)[0] == self._status


def fill_in(command: str, files: dump.Files) -> str:
    """A command that does not say where the dump goes takes it last."""
    paths = {"{}": files.dump, "{inputs}": files.inputs, "{weights}": files.weights}
    marked = command if "{}" in command else f"{command} {{}}"
    return re.sub(r"\{(inputs|weights)?\}", lambda mark: shlex.quote(str(paths[mark[0]])), marked)


def of_compiling(
    graph: Graph, values: Sequence[Any], builder: TrialCompiler, tolerance: float
) -> Failure | None:
    """What goes wrong when `graph` is compiled, run and compared with eager."""
    try:
        compiled = builder.compile(graph, values)
    except (CompileError, UnsupportedOpError) as error:
        _discard_reproducer(error)
        return Raises(builder, error, runs=False)
    judge = Judge(graph, values, tolerance)
    module = builder.load(compiled)
    try:
        results = call(module, graph, values)
    except (CallError, DeviceError) as error:
        return Raises(builder, error, runs=True)
    if not judge.fails(results):
        return None
    return Mismatch(builder, judge)
