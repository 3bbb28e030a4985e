"""The two compile steps, with their caching, progress and failure reports."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .. import pipelines
from .._base import codec
from .._base.errors import CompileError, Error, UnsupportedOpError, UsageError
from .._base.progress import announce
from .._base.report import Report
from .._base.toolchain import iree_compile_path
from ..pipelines import Options, Target
from . import cache, pool, recent_spirv, reproducers

_DIAGNOSTIC_LINES = 30
_DIAGNOSTIC_WIDTH = 400


@dataclass(frozen=True)
class Findings:
    """What the passes found out, beside the IR."""

    report: Report
    streamed: tuple[str, ...]


def lower(imported: bytes, target: Target, options: Options, *, cached: bool) -> tuple[bytes, Findings]:
    """Runs the target's passes on torch-dialect MLIR, and returns bytecode for `generate`."""

    def build() -> bytes:
        lowered, report, streamed = run_passes("lower", imported, target, options)
        return codec.encode(Findings(report, tuple(streamed))) + b"\n" + bytes(lowered)

    key = cache.key("lower", imported, codec.encode([target, options])) if cached else None
    findings, _, lowered = cache.fetch_or_build(key, build).partition(b"\n")
    return lowered, codec.decode(Findings, findings)


def run_passes(job: str, imported: bytes, target: Target, options: Options, *arguments: Any) -> Any:
    """Runs a job of the worker that takes `imported` through the pipeline."""
    error: Error
    try:
        verifies = os.environ.get("FXKILN_VERIFY", "0") not in ("", "0")
        return pool.run(
            job, imported, target, options, verifies, *arguments, on_step=partial(announce, "lower")
        )
    except pool.WorkerFailure as failure:
        error = CompileError(f"{failure}\n  stage: lower, pass: {failure.step or 'none yet'}")
    except UnsupportedOpError as refusal:
        error = refusal
    command = [sys.executable, "-m", "fxkiln.tools.opt", "{}", "--debug", "--pipeline", target.name]
    raise _reproducible(error, imported, [*command, *_option_flags(options)])


def optional_passes(target: Target) -> list[str]:
    """In the order in which they run. Only the worker imports the passes, and IREE's compiler with them."""
    try:
        return list(pool.run("optional_passes", target))
    except pool.WorkerFailure as failure:
        raise CompileError(f"cannot list the passes: {failure}") from None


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
        cache.key("generate", lowered, codec.encode([target, flags])) if cached and not extra_flags else None
    )
    run = partial(recent_spirv.generate, run_iree) if recent_spirv.is_used(lowered) else run_iree
    return cache.fetch_or_build(key, lambda: run(lowered, flags))


def run_iree(mlir: bytes, flags: Sequence[str], *, reproduce: bool = True) -> bytes:
    announce("generate code")
    command = [iree_compile_path(), "{}", *flags, "-o", "/dev/null"]
    try:
        status, output, diagnostics = pool.run("iree_compile", mlir, list(flags))
    except pool.WorkerFailure as failure:
        error = CompileError(f"cannot run iree-compile: {failure}\n  stage: generate code")
        raise _reproducible(error, mlir, command) from None
    if status == 0:
        return bytes(output)
    lines = [line[:_DIAGNOSTIC_WIDTH] for line in diagnostics.strip().splitlines()[:_DIAGNOSTIC_LINES]]
    if status > 0 and lines and lines[0].startswith("iree-compile: ") and " --" in lines[0].replace("'", ""):
        raise UsageError(lines[0].split("  Try:")[0])
    message = "\n".join([f"iree-compile {pool.describe_exit(status)}", *lines])
    if not reproduce:
        raise CompileError(message)
    raise _reproducible(CompileError(f"{message}\n  stage: generate code"), mlir, command)


def text(mlir: bytes, *, locations: bool = False) -> str:
    try:
        return str(pool.run("text", mlir, locations))
    except pool.WorkerFailure as failure:
        raise CompileError(f"cannot print the module: {failure}") from None


def _reproducible(error: Error, mlir: bytes, command: Sequence[str]) -> Error:
    try:
        readable = text(mlir, locations=True).encode()
    except Error:
        readable = mlir
    reproducers.attach(error, "input.mlir", readable, command)
    return error
