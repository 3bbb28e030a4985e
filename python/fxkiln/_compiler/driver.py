"""The two compile steps, with their caching, progress and failure reports."""

import dataclasses
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import _codec, pipelines
from .._errors import CompileError, Error, UsageError
from .._progress import announce
from .._report import Report
from ..pipelines import Options, Target
from . import cache, pool
from .tools import iree_compile_path

_DIAGNOSTIC_LINES = 30
_DIAGNOSTIC_WIDTH = 400


@dataclass(frozen=True)
class Findings:
    """What the passes found out, beside the IR."""

    report: Report
    streamed: tuple[str, ...]


def lower(
    imported: bytes, target: Target, options: Options, *, cached: bool, until: str | None = None
) -> tuple[bytes, Findings]:
    """Runs the target's passes on torch-dialect MLIR, and returns bytecode for `generate`."""

    def build() -> bytes:
        try:
            lowered, report, streamed = pool.run(
                "lower", imported, target, options, until, on_step=lambda step: announce("lower", step)
            )
        except pool.WorkerFailure as failure:
            command = [sys.executable, "-m", "fxkiln.tools.opt", "{}", "--pipeline", target.name]
            place = f"stage: lower, pass: {failure.step or 'none yet'}"
            raise _reproducible(str(failure), place, imported, [*command, *_option_flags(options)]) from None
        return _codec.encode(Findings(report, tuple(streamed))) + b"\n" + bytes(lowered)

    key = cache.key("lower", imported, _codec.encode([target, options, until])) if cached else None
    findings, _, lowered = cache.fetch_or_build(key, build).partition(b"\n")
    return lowered, _codec.decode(Findings, findings)


def _option_flags(options: Options) -> list[str]:
    flags = []
    for field in dataclasses.fields(options):
        value, flag = getattr(options, field.name), "--" + field.name.replace("_", "-")
        if isinstance(value, tuple):
            flags += [f"{flag}={item}" for item in value]
        elif value != field.default:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def generate(lowered: bytes, target: Target, extra_flags: Sequence[str] = (), *, cached: bool) -> bytes:
    """Runs IREE on lowered MLIR. An extra flag replaces the pipeline's flag of the same name."""
    replaced = {flag.partition("=")[0] for flag in extra_flags}
    flags = [flag for flag in pipelines.iree_flags(target) if flag.partition("=")[0] not in replaced]
    flags += extra_flags
    # Extra flags may name files to read or write, which a cache cannot know about.
    key = (
        cache.key("generate", lowered, _codec.encode([target, flags])) if cached and not extra_flags else None
    )
    return cache.fetch_or_build(key, lambda: run_iree(lowered, flags))


def run_iree(mlir: bytes, flags: Sequence[str], *, reproduce: bool = True) -> bytes:
    announce("generate code")
    try:
        status, output, diagnostics = pool.run("iree_compile", mlir, list(flags))
    except pool.WorkerFailure as failure:
        raise CompileError(f"cannot run iree-compile: {failure}") from None
    if status == 0:
        return bytes(output)
    lines = [line[:_DIAGNOSTIC_WIDTH] for line in diagnostics.strip().splitlines()[:_DIAGNOSTIC_LINES]]
    if status > 0 and lines and lines[0].startswith("iree-compile: ") and " --" in lines[0].replace("'", ""):
        raise UsageError(lines[0].split("  Try:")[0])
    message = "\n".join([f"iree-compile {pool.describe_exit(status)}", *lines])
    if not reproduce:
        raise CompileError(message)
    command = [iree_compile_path(), "{}", *flags, "-o", "/dev/null"]
    raise _reproducible(message, "stage: generate code", mlir, command)


def text(mlir: bytes, *, locations: bool = False) -> str:
    try:
        return str(pool.run("text", mlir, locations))
    except pool.WorkerFailure as failure:
        raise CompileError(f"cannot print the module: {failure}") from None


def _reproducible(message: str, place: str, mlir: bytes, command: Sequence[str]) -> CompileError:
    """An error whose input is saved in a new directory. "{}" in `command` stands for that file."""
    try:
        readable = text(mlir, locations=True).encode()
    except Error:
        readable = mlir
    try:
        directory = Path(tempfile.mkdtemp(prefix="fxkiln-repro-"))
        saved = directory / "input.mlir"
        saved.write_bytes(readable)
        line = shlex.join(str(saved) if word == "{}" else word for word in command)
        (directory / "reproduce.sh").write_text(f"#!/bin/sh\nexec {line}\n")
    except OSError as problem:
        return CompileError(f"{message}\n  {place}\n  no reproducer was saved: {problem}")
    error = CompileError(f"{message}\n  {place}\n  reproduce: {line}")
    error.reproducer, error.command = str(directory), line
    return error
