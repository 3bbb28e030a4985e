"""Builds the bundle: a zip archive that Python runs, with modules, their graphs and fxkiln's own source.

Weights and inputs are not in it. The machine that runs it draws them from seeds.
"""

import dataclasses
import json
import os
import tempfile
import uuid
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fxkiln
from fxkiln._base import dtypes
from fxkiln._base.errors import UsageError
from fxkiln._base.files import PathLike, replacing
from fxkiln._base.progress import announce
from fxkiln._graph.graph import Graph
from fxkiln._stages import resolve_target
from fxkiln.pipelines import gpu

from . import cases, graphs, steps, tuning
from .hopper_cases import HOPPER, HOPPER_LARGE
from .run import FORMAT_VERSION

_MAIN = """import os, sys, tempfile, zipfile

with tempfile.TemporaryDirectory() as directory:
    zipfile.ZipFile(os.path.dirname(__file__)).extractall(directory)
    sys.path[0] = directory
    # An import that asks torch whether it has CUDA would start the driver, which does not survive a fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    from gpu_check.run import main

    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    status = main(directory, sys.argv[1:])
sys.exit(status)
"""


@dataclass(frozen=True)
class Entry:
    """One that is not `timed` is small, and is also checked at other sizes.

    A graph carries about as many `candidates` to tune.
    One with `cpu_targets`, the most demanding first, is also timed on the CPU's cores.
    """

    name: str
    source: Graph | steps.Training
    timed: bool = False
    cpu_targets: Sequence[str] = ()
    candidates: int = 0
    precision: str | None = None


def kernel_cases(target: str) -> dict[str, cases.Case]:
    """Those that the target has the types for."""
    resolved = resolve_target(target)
    has_doubles = resolved.kind == "cpu" or "f64" in gpu.device_of(resolved).floats
    own = HOPPER | HOPPER_LARGE if resolved.arch == "sm_90a" else {}
    return {
        name: case
        for name, case in (cases.CASES | cases.LARGE | own).items()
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


def _write_entry(entry: Entry, stem: Path, target: str, options: dict[str, Any]) -> dict[str, Any]:
    """Writes its files, and returns what the index says of it."""
    module = stem.with_suffix(".vmfb")
    cpu_modules = {f"{stem.name}-cpu{n}.vmfb": name for n, name in enumerate(entry.cpu_targets)}
    tunes = False
    if isinstance(entry.source, steps.Training):
        entry.source.save(module, target, **options)
    else:
        bare = dataclasses.replace(entry.source, weights={})
        options = options | {"precision": entry.precision} if entry.precision else options
        bare.lower(target, **options).compile().save(module)
        for name, cpu_target in cpu_modules.items():
            bare.lower(cpu_target).compile().save(stem.with_name(name))
        stem.with_suffix(".graph").write_bytes(graphs.dumps(_without_random_weights(entry.source)))
        tunes = entry.candidates > 0 and tuning.write(bare, stem, target, options, entry.candidates)
    return {
        "name": entry.name,
        "file": stem.name,
        "timed": entry.timed,
        "tunes": tunes,
        "is_step": isinstance(entry.source, steps.Training),
        "cpu_modules": list(cpu_modules),
    }


def build(path: PathLike, target: str, entries: Iterable[Entry], **options: Any) -> None:
    """Entries run in the order given. `options` are those of `Graph.lower`."""
    index: dict[str, dict[str, Any]] = {}
    with replacing(Path(path)) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for number, entry in enumerate(entries):
            if entry.name in index:
                raise UsageError(f"two entries are called {entry.name}")
            announce("bundle", entry.name)
            with tempfile.TemporaryDirectory() as directory:
                index[entry.name] = _write_entry(entry, Path(directory, str(number)), target, options)
                for written in sorted(Path(directory).iterdir()):
                    archive.write(written, written.name)
        for source, name in _source_files():
            archive.write(source, name)
        archive.writestr("__main__.py", _MAIN)
        contents = {
            "version": FORMAT_VERSION,
            "bundle": uuid.uuid4().hex,
            "target": resolve_target(target).name,
            "entries": list(index.values()),
        }
        archive.writestr("index.json", json.dumps(contents))
