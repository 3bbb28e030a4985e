"""`fxkiln inspect --html`."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _stages
from .._base.errors import CallError, DeviceError, UsageError
from .._base.files import replacing
from .._compiler import driver
from .._diagnose.report import page
from .._runtime.program import CompiledProgram
from . import graph_values, sources, terminal

if TYPE_CHECKING:
    from .._diagnose.bench.profile import Profile
    from .._graph.graph import Graph


def write(arguments: argparse.Namespace) -> int:
    output, source = Path(arguments.html), Path(arguments.source)
    if arguments.json:
        raise UsageError("--html and --json cannot be combined")
    if output.is_dir() or not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: name a file in a directory that exists")
    code = arguments.source.rpartition(":")[0] if sources.is_factory(arguments.source) else source
    for read in filter(None, (code, *arguments.weights)):
        if output.exists() and os.path.exists(read) and output.samefile(read):
            raise UsageError(f"writing {output} would destroy an input of this command")
    if source.suffix == ".vmfb" or CompiledProgram.is_at(source):
        note = "A module holds neither its source nor its IR, and is not timed. Inspect its source for those."
        contents = page.Contents(str(source), CompiledProgram.read(source).manifest.report, notes=[note])
    else:
        contents = _of_source(arguments)
    with replacing(output) as file:
        file.write(page.render(contents).encode())
    terminal.note(f"wrote {output}")
    return 0


def _of_source(arguments: argparse.Namespace) -> page.Contents:
    options = sources.options(arguments)
    graph = sources.read(arguments).graph
    settings = {name: value for name, value in options.items() if name not in ("target", "cache")}
    target, imported = _stages.target_with_plans(graph, options), _stages.import_graphs({"main": graph})
    listings, report = driver.run_passes("listings", imported, target, _stages.resolve_options(settings))
    contents = page.Contents(graph.source, report, graph, listings, notes=[*graph.notes, *target.notes])
    contents.notes += [f"Assumed: {text}" for text in graph.assumptions]
    contents.files = (
        page.dump_lines(arguments.source) if sources.is_dump(arguments.source) else page.code_lines(graph)
    )
    if arguments.no_time:
        contents.notes.append("Not timed, because of --no-time.")
    elif target.kind != "cpu":
        contents.notes.append("Not timed: kernels can be timed only on the CPU.")
    else:
        try:
            contents.profile = _profile(arguments, graph, options)
        except (CallError, DeviceError) as error:
            contents.notes.append(f"Not timed: {error}")
            terminal.note(f"note: not timed: {error}")
    return contents


def _profile(arguments: argparse.Namespace, graph: "Graph", options: dict[str, Any]) -> "Profile":
    from .._diagnose.bench.profile import profile

    weights, inputs = (
        graph_values.weights_for_graph(arguments, graph),
        graph_values.inputs_for_graph(arguments, graph),
    )
    return profile(
        graph, inputs, weights, threads=arguments.threads, iree_flags=arguments.iree_flags, **options
    )
