"""fxkiln-opt: runs passes on torch-dialect MLIR or on the loop IR, and prints the result."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from iree.compiler import ir

from .._base.encodings import PRECISIONS
from .._base.errors import CompileError, Error, ReadError, UsageError
from .._base.report import Report
from ..passes.step import Step
from ..pipelines import Options, Target, parse_target, saved, stages
from ..pipelines.compilation import Compilation


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxkiln-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", help="MLIR text or bytecode, or the loop IR; - is standard input")
    parser.add_argument(
        "--pipeline",
        metavar="TARGET",
        nargs="?",
        const="",
        help="run the passes that remain, for this target or the file's",
    )
    parser.add_argument("--compile-to", metavar="PASS", help="run the passes that remain, as far as this one")
    parser.add_argument("--target", help="what single passes are for; the default is the file's, or cpu")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PASS", help="leave it out of the pipeline"
    )
    parser.add_argument("--tf32", action="store_true", help="let f32 matmuls use TF32 on CUDA")
    parser.add_argument("--precision", choices=PRECISIONS, help="what narrow-weights narrows to")
    parser.add_argument("--keep-f32", action="append", default=[], metavar="NODE", help="do not narrow it")
    parser.add_argument("--profile", action="store_true", help="make each kernel record when it starts")
    parser.add_argument("--origins", action="store_true", help="show where each operation or nest came from")
    parser.add_argument(
        "--explain", action="store_true", help="print what each pass did, and the kernels, in place of the IR"
    )
    parser.add_argument("--debug", action="store_true", help="show the traceback of a pass that fails")
    group = parser.add_argument_group(
        "passes", f"They run in the order given. --{stages.KERNELS} runs all on loops."
    )
    for name in (*(name for name in stages.all_stages() if ":" not in name), stages.KERNELS):
        group.add_argument(f"--{name}", dest="passes", action="append_const", const=name)
    return parser


def _contents(file: str) -> bytes:
    try:
        return sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    except OSError as error:
        raise ReadError(error.strerror or "cannot be read", source=file) from error


def _target(arguments: argparse.Namespace, header: saved.Pipeline) -> Target:
    asked = [parse_target(name) for name in (arguments.pipeline, arguments.target) if name]
    if len({target.name for target in asked}) > 1:
        raise UsageError("--pipeline and --target name different targets")
    if not asked or not header.target:
        return asked[0] if asked else parse_target(header.target or "cpu")
    if asked[0].name != parse_target(header.target).name and not stages.is_portable(
        header.after or stages.LOOPS
    ):
        raise UsageError(f"after {header.after}, this file is for {header.target} alone, not {asked[0].name}")
    return asked[0]


def _options(arguments: argparse.Namespace, own: Options) -> Options:
    skip = tuple(dict.fromkeys([*own.skip, *arguments.skip]))
    return replace(
        own,
        skip=skip,
        profile=own.profile or arguments.profile,
        tf32=own.tf32 or arguments.tf32,
        precision=arguments.precision or own.precision,
        keep_f32=(*own.keep_f32, *arguments.keep_f32),
    )


def _steps(arguments: argparse.Namespace, compilation: Compilation) -> Iterator[Step]:
    """Each must have run before the next is asked for."""
    passes = stages.passes_of(compilation.target.kind)
    by_name = {step.name: step for step in passes}
    for name in arguments.passes or ():
        if name == stages.KERNELS:
            on_torch = passes[: stages.passes_until(stages.LOOPS, compilation.target.kind) - 1]
            yield from (step for step in compilation.remaining() if step not in on_torch)
        elif name in by_name:
            yield by_name[name]
        else:
            compilation.note_absent(name)
    if arguments.pipeline is not None or arguments.compile_to:
        yield from compilation.remaining(arguments.compile_to)


def _explain(report: Report) -> None:
    for summary in report.passes:
        print(f"{summary.name}: {summary.describe()}")
    for rewrite in (*report.fused, *report.declined):
        outcome = f"declined: {rewrite.reason}" if rewrite.reason else f"fused: {rewrite.rule}"
        place = f" (at {rewrite.location})" if rewrite.location else ""
        print(f"{rewrite.pass_name}: @{rewrite.function}: {outcome}{place}")
    for dispatch in report.dispatches:
        ops = ", ".join(sorted({op.op for op in dispatch.ops}))
        print(f"@{dispatch.function}: {'at load' if dispatch.at_load else 'kernel'}: {dispatch.kind}: {ops}")


def _run(arguments: argparse.Namespace) -> None:
    code, found = saved.read(_contents(arguments.file), arguments.file)
    header = found or saved.Pipeline()
    target, options = _target(arguments, header), _options(arguments, header.options)
    compilation = Compilation(code, target, options, header.after or None, verifies=True)
    for step in _steps(arguments, compilation):
        try:
            compilation.run(step)
        except Exception as failure:
            if isinstance(failure, Error) or arguments.debug:
                raise
            raise CompileError(f"{step.name} failed: {type(failure).__name__}: {failure}") from failure
    for note in compilation.report.notes:
        print(f"note: {note}", file=sys.stderr)
    if arguments.explain:
        _explain(compilation.report)
    else:
        resumable = found is not None or bool(arguments.compile_to)
        print(saved.write(compilation, arguments.origins or header.origins, resumable))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        with ir.Context(), ir.Location.unknown():
            _run(arguments)
    except Error as error:
        print(f"fxkiln-opt: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
