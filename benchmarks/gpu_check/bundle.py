"""Builds the bundle: a zip archive that Python runs, with modules, their graphs and fxkiln's own source.

Weights and inputs are not in it. The machine that runs it draws them from seeds.
"""

import dataclasses
import json
import os
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fxkiln
from fxkiln._base import dtypes
from fxkiln._base.files import PathLike, replacing
from fxkiln._base.progress import announce
from fxkiln._graph.graph import Graph
from fxkiln._stages import resolve_target
from fxkiln.pipelines import gpu

from . import cases, graphs
from .run import FORMAT_VERSION

_MAIN = """import os, sys, tempfile, zipfile

with tempfile.TemporaryDirectory() as directory:
    zipfile.ZipFile(os.path.dirname(__file__)).extractall(directory)
    sys.path[0] = directory
    from gpu_check.run import main

    status = main(directory, sys.argv[1:])
sys.exit(status)
"""


@dataclass(frozen=True)
class Entry:
    """One that is not `timed` is small, and is checked on three sets of values in place of one."""

    name: str
    graph: Graph
    timed: bool = False


def kernel_cases(target: str) -> dict[str, cases.Case]:
    """Those that the target has the types for."""
    resolved = resolve_target(target)
    has_doubles = resolved.kind == "cpu" or "f64" in gpu.device_of(resolved).floats
    return {
        name: case
        for name, case in (cases.CASES | cases.LARGE).items()
        if has_doubles or name not in cases.DOUBLES
    }


def _without_random_weights(graph: Graph) -> Graph:
    """Keeps the weights that random values cannot stand in for, such as masks and positions."""
    kept = {
        weight.name: graph.weights[weight.name]
        for weight in graph.signature.weights
        if weight.name in graph.weights
        and (weight.role != "checkpoint" or weight.type.dtype not in dtypes.FLOATS)
    }
    return dataclasses.replace(graph, weights=kept, example_inputs=None)


def _source_files() -> Iterator[tuple[Path, str]]:
    """Those of fxkiln and of this package, with their names in the archive."""
    for package in (Path(fxkiln.__file__).parent, Path(__file__).parent):
        # A checkout holds some folders as links.
        for folder, _, names in os.walk(package, followlinks=True):
            for path in (Path(folder, name) for name in names if not name.endswith(".pyc")):
                yield path, str(path.relative_to(package.parent))


def build(path: PathLike, target: str, entries: Iterable[Entry], **options: Any) -> None:
    """`options` are those of `Graph.lower`."""
    index: list[dict[str, Any]] = []
    with (
        replacing(Path(path)) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
        tempfile.TemporaryDirectory() as directory,
    ):
        for number, entry in enumerate(entries):
            announce("bundle", entry.name)
            module = Path(directory, f"{number}.vmfb")
            dataclasses.replace(entry.graph, weights={}).lower(target, **options).compile().save(module)
            archive.write(module, module.name)
            archive.writestr(f"{number}.graph", graphs.dumps(_without_random_weights(entry.graph)))
            index.append({"name": entry.name, "timed": entry.timed})
        for source, name in _source_files():
            archive.write(source, name)
        archive.writestr("__main__.py", _MAIN)
        contents = {"version": FORMAT_VERSION, "target": resolve_target(target).name, "entries": index}
        archive.writestr("index.json", json.dumps(contents))
