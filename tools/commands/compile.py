"""Compile a graph into a .vmfb module, with its weights in an .irpa file beside it."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..._base.errors import UsageError
from ..._base.files import replacing
from .. import sources, terminal

if TYPE_CHECKING:
    from ..._graph.graph import Graph
    from ..._stages import Compiled

_OWN_STAGES = ("graph", "torch", "stream")
_IREE_STAGES = ("executable-sources", "executable-configurations", "executable-targets", "hal", "vm")


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser, also="; or hf:NAME_OR_FOLDER, a language model for `fxkiln generate`")
    group = parser.add_argument_group("language models")
    group.add_argument("--context", type=int, metavar="N", help="the most tokens in a text; by default 2048")
    group.add_argument(
        "--batch", type=int, metavar="N", help="the most texts that share a step; by default 8"
    )
    sources.add_target(parser)
    parser.add_argument("--device", help="with --tune, the device to time on, such as cuda:1")
    parser.add_argument("--threads", type=int, metavar="N", help="with --tune, the CPU threads to time with")
    parser.add_argument("-o", "--output", metavar="FILE", help="the file to write")
    parser.add_argument(
        "--compile-to",
        metavar="STAGE",
        help=f"stop and write text instead: {', '.join(_OWN_STAGES + _IREE_STAGES)}, or the name of a pass "
        "(NAME:2 for its second run); fxkiln-opt can go on from there",
    )
    parser.add_argument(
        "--origins", action="store_true", help="with --compile-to, show where each loop nest came from"
    )


def main(arguments: argparse.Namespace) -> int:
    options = sources.options(arguments)
    if "tune" not in options and (arguments.device, arguments.threads) != (None, None):
        raise UsageError("--device and --threads apply only with --tune: give them when the module runs")
    stage = None if arguments.compile_to in ("end", "vmfb") else arguments.compile_to
    output = None if arguments.output in (None, "-") else Path(arguments.output)
    if output is None and stage is None:
        raise UsageError("name the module to write, as in -o model.vmfb")
    if output is not None:
        _check_output(output, arguments)
    if sources.is_language_model(arguments.source):
        return _save(_generator(arguments, options), output)
    if (arguments.context, arguments.batch) != (None, None):
        raise UsageError("--context and --batch apply only to a language model, hf:NAME")
    graph = sources.read(arguments).graph

    if stage is not None:
        text = _text_at(stage, graph, options, arguments)
        if output is None:
            terminal.say(text)
        else:
            with replacing(output) as file:
                file.write(text.encode() + b"\n")
        return 0

    return _save(graph.lower(**options).compile(iree_flags=arguments.iree_flags), output)


def _generator(arguments: argparse.Namespace, options: dict[str, Any]) -> "Compiled":
    from ..._generation import DEFAULT_BATCH, compiled_generator

    if arguments.compile_to or arguments.weights or arguments.shape or arguments.select is not None:
        raise UsageError("--compile-to, --weights, --shape and --select do not apply to a language model")
    batch = DEFAULT_BATCH if arguments.batch is None else arguments.batch
    options |= {"keep_f32": arguments.keep_f32, "iree_flags": arguments.iree_flags}
    return compiled_generator(arguments.source, None, arguments.context, batch, None, **options)[0]


def _save(compiled: "Compiled", output: Path | None) -> int:
    assert output is not None
    compiled.save(output)
    for text in compiled.report.notes:
        terminal.note(f"note: {text}")
    if missing := compiled._weights.missing:
        count = terminal.counted(len(missing), "weight")
        terminal.note(f"note: no values for {count}; give them with --weights, now or when the module runs")
    if sys.stderr.isatty():
        terminal.note(f"wrote {output} for {compiled.report.target}")
    return 0


def _check_output(output: Path, arguments: argparse.Namespace) -> None:
    if output.is_dir():
        raise UsageError(f"cannot write {output}: it is a directory")
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no directory {output.parent}")
    if arguments.save_plans and Path(arguments.save_plans).resolve() in (
        output.resolve(),
        output.with_suffix(".irpa").resolve(),
    ):
        raise UsageError(f"--save-plans needs a file of its own, not {arguments.save_plans}")
    source = arguments.source.rpartition(":")[0] if sources.is_factory(arguments.source) else arguments.source
    for written in (output, output.with_suffix(".irpa")):
        for read in filter(None, (source, *arguments.weights, arguments.plans)):
            if written.exists() and os.path.exists(read) and written.samefile(read):
                raise UsageError(f"writing {written} would destroy an input of this command")


def _text_at(stage: str, graph: "Graph", options: dict[str, Any], arguments: argparse.Namespace) -> str:
    from ... import _stages
    from ..._compiler import driver

    if stage == "graph":
        return graph.module.code.strip()
    if stage == "stream":
        return graph.lower(**options).mlir.strip()
    if stage in _IREE_STAGES:
        lowered = graph.lower(**options)
        flags = [*arguments.iree_flags, f"--compile-to={stage}"]
        return driver.generate(lowered._bytecode, lowered._target, flags, cached=False).decode().strip()
    imported = _stages.import_graphs({"main": graph})
    if stage == "torch":
        return driver.text(imported, locations=arguments.origins).strip()
    settings = {name: value for name, value in options.items() if name not in ("target", "cache")}
    target, resolved = _stages.target_with_plans(graph, options), _stages.resolve_options(settings)
    try:
        text, notes = driver.run_passes("text_after", imported, target, resolved, stage, arguments.origins)
    except UsageError as error:
        raise UsageError(f"{error}; the other stages are {', '.join(_OWN_STAGES + _IREE_STAGES)}") from error
    for note in notes:
        terminal.note(f"note: {note}")
    return str(text)
