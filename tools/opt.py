"""fxkiln-opt: runs passes on torch-dialect MLIR, and prints the result."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from iree.compiler import ir

from .. import pipelines
from .._base.errors import Error, ReadError
from .._base.report import Report
from ..pipelines import stages
from ..pipelines.compilation import Compilation


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fxkiln-opt", description=__doc__, allow_abbrev=False)
    parser.add_argument("file", help="MLIR text or bytecode; - is standard input")
    for name in (name for name in stages.all_stages() if ":" not in name):
        parser.add_argument(
            f"--{name}", dest="passes", action="append_const", const=name, help="run this pass"
        )
    parser.add_argument("--pipeline", metavar="TARGET", help="run every pass for a target")
    parser.add_argument(
        "--skip", action="append", default=[], metavar="PASS", help="leave it out of the pipeline"
    )
    parser.add_argument("--tf32", action="store_true", help="let f32 matmuls use TF32 on CUDA")
    parser.add_argument("--profile", action="store_true", help="make each kernel record when it starts")
    parser.add_argument(
        "--explain", action="store_true", help="print rewrites and kernels in place of the IR"
    )
    return parser


def _parse(file: str) -> ir.Module:
    try:
        data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        return ir.Module.parse(data)
    except OSError as error:
        raise ReadError(error.strerror or "cannot be read", source=file) from error
    except ir.MLIRError as error:  # type: ignore[attr-defined]
        raise ReadError(str(error), source=file) from error


def _explain(report: Report) -> None:
    for rewrite in (*report.fused, *report.declined):
        outcome = f"declined: {rewrite.reason}" if rewrite.reason else f"fused: {rewrite.rule}"
        print(f"{rewrite.pass_name}: @{rewrite.function}: {outcome} (at {rewrite.location})")
    for dispatch in report.dispatches:
        ops = ", ".join(sorted({op.op for op in dispatch.ops}))
        print(f"@{dispatch.function}: {'at load' if dispatch.at_load else 'kernel'}: {dispatch.kind}: {ops}")


def _run(arguments: argparse.Namespace) -> None:
    options = pipelines.Options(tuple(arguments.skip), arguments.profile, arguments.tf32)
    target = pipelines.parse_target(arguments.pipeline or "cpu")
    by_name = {step.name: step for step in stages.passes_of(target.kind)}
    with ir.Context(), ir.Location.unknown():
        compilation = Compilation(_parse(arguments.file), target, options)
        for name in arguments.passes or ():
            compilation.run(by_name[name])
        for step in compilation.remaining() if arguments.pipeline else ():
            compilation.run(step)
        if arguments.explain:
            _explain(compilation.report)
        else:
            print(compilation.code)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _run(_parser().parse_args(argv))
    except Error as error:
        print(f"fxkiln-opt: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
