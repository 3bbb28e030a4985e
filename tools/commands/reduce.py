"""Shrink a graph while the same failure remains, and write it as a small dump with its inputs."""

import argparse
import itertools
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._base.errors import UsageError
from .. import graph_values, sources, terminal, values
from . import check

if TYPE_CHECKING:
    from ..._diagnose.reduction.failures import Failure
    from ..._diagnose.trial import TrialCompiler
    from ..._graph.graph import Graph
    from ..._sources.dumps.writing.case import Case
    from ..._sources.dumps.writing.dump import Files


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser)
    sources.add_target(parser)
    values.add_inputs(parser)
    values.add_device(parser)
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="the dump to write; its inputs and weights go in .npz and .safetensors files beside it",
    )
    group = parser.add_argument_group(
        "failure", "By default, whichever comes first: a compile error or crash, or a mismatch with eager."
    )
    kind = group.add_mutually_exclusive_group()
    kind.add_argument("--nonfinite", action="store_true", help="the finding of check --nonfinite")
    kind.add_argument(
        "--test",
        metavar="COMMAND",
        help="the exit status of a shell command, in which {}, {inputs} and {weights} stand for the files",
    )
    check.add_tolerance(group)
    parser.add_argument("--max-tries", type=int, metavar="N", help="stop after this many candidates")
    parser.add_argument("--json", action="store_true", help="print the outcome as JSON")


def main(arguments: argparse.Namespace) -> int:
    from ..._diagnose.reduction import search
    from ..._graph import stepping
    from ..._sources.dumps.writing import dump

    files = dump.Files(Path(arguments.output))
    _check_usage(arguments, files)
    builder = check.builder(arguments)
    graph = sources.read(arguments).graph
    weights = graph_values.weights_for_graph(arguments, graph)
    operands = stepping.placeholder_values(graph, graph_values.inputs_for_graph(arguments, graph), weights)
    tolerance = check.tolerance(arguments, graph)
    starts = search.forms(graph, operands)
    if (whole := next(starts, None)) is None:
        raise UsageError("the graph holds a value that a dump cannot, so it cannot be reduced")
    failure = _failure(arguments, graph, operands, whole, builder, tolerance)

    def save(case: "Case") -> None:
        heading = [f"Reduced from {graph.source}, keeping {failure.description}."]
        dump.save(case, files, [*heading, _command(arguments, case, files, tolerance)])
        if whole.with_role("weight") and not case.with_role("weight"):
            files.weights.unlink(missing_ok=True)

    terminal.note(f"reducing {terminal.counted(len(whole.operations), 'operation')}: {failure.description}")
    save(whole)
    reducer, finished = search.Search(failure, save, arguments.max_tries), False
    try:
        reducer.run(itertools.chain([whole], starts))
        finished = True
    except search.OutOfTries:
        pass
    except (KeyboardInterrupt, SystemExit):
        # The signal may have come between the renaming of two of the files.
        save(best := reducer.best or whole)
        terminal.note(
            f"{files.dump} holds the best so far: {terminal.counted(len(best.operations), 'operation')}"
        )
        raise

    best = reducer.best or whole
    facts = {
        "failure": failure.description,
        "dump": str(files.dump),
        "inputs": str(files.inputs),
        "weights": str(files.weights) if best.with_role("weight") else None,
        "operations": [stepping.origin(node).node for node in best.operations],
        "operations_before": len(whole.operations),
        "tries": reducer.tries,
        "compiles": builder.compiles,
        "finished": finished,
        "command": _command(arguments, best, files, tolerance),
    }
    terminal.say_json(facts) if arguments.json else _print(facts)
    return 0


def _check_usage(arguments: argparse.Namespace, files: "Files") -> None:
    if arguments.max_tries is not None and arguments.max_tries < 1:
        raise UsageError(f"--max-tries must be at least 1, got {arguments.max_tries}")
    if arguments.keep_f32:
        raise UsageError("--keep-f32 does not apply to reduce, which cuts the nodes that it names")
    if (
        files.dump.is_dir()
        or files.dump.suffix in (".npz", ".safetensors", ".pt2")
        or arguments.output == "-"
    ):
        raise UsageError(f"cannot write {files.dump}: name a text file, as in -o small.txt")
    if not files.dump.parent.is_dir():
        raise UsageError(f"cannot write {files.dump}: there is no directory {files.dump.parent}")
    source = arguments.source.rpartition(":")[0] if sources.is_factory(arguments.source) else arguments.source
    given = [word.partition("@")[2] for word in arguments.input]
    for written in (files.dump, files.inputs, files.weights):
        for read in filter(None, (source, *arguments.weights, *given)):
            if written.exists() and os.path.exists(read) and written.samefile(read):
                raise UsageError(f"writing {written} would destroy an input of this command")


def _failure(
    arguments: argparse.Namespace,
    graph: "Graph",
    operands: Sequence[Any],
    whole: "Case",
    builder: "TrialCompiler",
    tolerance: float,
) -> "Failure":
    from ..._diagnose import nonfinite
    from ..._diagnose.reduction import failures

    if arguments.test is not None:
        return failures.Command(arguments.test, whole)
    if arguments.nonfinite:
        if (first := nonfinite.scan(graph, operands, advise=False).first) is None:
            raise UsageError(
                "there is nothing to reduce: no node makes an infinity or a NaN from these inputs"
            )
        return failures.NonFinite(first.origin.node)
    if (failure := failures.of_compiling(graph, operands, builder, tolerance)) is None:
        raise UsageError(
            "there is nothing to reduce: the graph compiles, and matches eager on these inputs\n"
            "  try: --input, --nonfinite or --test"
        )
    return failure


def _command(arguments: argparse.Namespace, case: "Case", files: "Files", tolerance: float) -> str:
    from ..._diagnose.reduction.failures import fill_in

    if arguments.test is not None:
        return fill_in(arguments.test, files)
    words = ["fxkiln", "check", str(files.dump), f"--input=@{files.inputs}"]
    words += [f"--weights={files.weights}"] if case.with_role("weight") else []
    if arguments.nonfinite:
        return shlex.join([*words, "--nonfinite"])
    words += [f"--tolerance={tolerance:g}", *(f"--skip={name}" for name in arguments.skip)]
    words += [] if (target := sources.target(arguments)) == "cpu" else [f"--target={target}"]
    words += [f"--{name}={vars(arguments)[name]}" for name in ("device", "threads") if vars(arguments)[name]]
    return shlex.join([*words, *["--tf32"] * arguments.tf32, *arguments.iree_flags])


def _print(facts: dict[str, Any]) -> None:
    effort = terminal.counted(facts["tries"], "try", "tries")
    effort += f", {terminal.counted(facts['compiles'], 'compile')}" if facts["compiles"] else ""
    effort += "" if facts["finished"] else "; stopped by --max-tries"
    size = f"{len(facts['operations'])} of {terminal.counted(facts['operations_before'], 'operation')}"
    terminal.say(f"wrote {facts['dump']}: {size} ({effort})")
    terminal.say(f"  reproduce: {facts['command']}")
