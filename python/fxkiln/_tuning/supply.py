"""Compiles trials."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._base.errors import CompileError
from .._base.files import replacing
from .._base.report import Report
from .._base.trials import Subject
from .._compiler import driver, pool
from .._runtime.program import CompiledProgram, Manifest, Requirements
from ..pipelines import Options, Target
from .kernel_trials import Trial


def requirements_of(target: Target) -> Requirements:
    return Requirements(target.name, target.kind, target.arch, tuple(target.features))


def write_program(path: Path, program: CompiledProgram) -> Path:
    with replacing(path) as file:
        program.write(file)
    return path


class Compiler:
    """Writes its modules in `folder`."""

    def __init__(self, target: Target, options: Options, folder: Path) -> None:
        self._target, self._options, self._folder = target, options, folder
        self._numbers = itertools.count()

    def _run(self, job: str, *arguments: Any) -> Any:
        try:
            return pool.run(job, *arguments, self._target, self._options)
        except pool.WorkerFailure as failure:
            raise CompileError(str(failure)) from None

    def trials(self, wanted: Sequence[tuple[Subject, str]]) -> list[Trial]:
        lowered = self._run("trial_module", wanted)
        code = driver.generate(lowered, self._target, cached=False)
        program = CompiledProgram(code, Manifest(requirements_of(self._target), {}, Report()))
        module = write_program(self._folder / f"trials{next(self._numbers)}.vmfb", program)
        return [Trial(plan, module, f"trial{number}") for number, (_, plan) in enumerate(wanted)]

    def neighbours(self, subject: Subject, plans: Sequence[str]) -> list[str]:
        try:
            return list(self._run("neighbours", subject, plans))
        except CompileError:
            return []
