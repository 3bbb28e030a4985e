"""Tunes one module: searches for each kernel's plan, and then confirms the winners on the whole."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from .._base import codec, dtypes, files
from .._base.progress import announce, shown
from .._base.tuning import Tuning, saved_at
from .._compiler import cache, driver
from .._runtime import archive, discovery
from .._runtime.module import threads_for
from .._runtime.program import CompiledProgram, Manifest
from .._runtime.weights import WeightSet
from ..pipelines import Options, Target
from .bench import Bench, Failure
from .request import Request
from .search import Search
from .supply import Compiler, requirements_of, write_program

# Shares of the budget: the least that the search gets, and what the race of the whole modules takes.
_SEARCH_SHARE, _CONFIRMING_SHARE = 0.5, 0.1
_LONGEST_CONFIRMING_SECONDS = 10.0

Build = Callable[[Target], CompiledProgram]


@dataclasses.dataclass(frozen=True)
class Job:
    """The module for `plain` is the one to beat, and `manifest` is its. `target` may offer more plans."""

    imported: bytes
    plain: Target
    target: Target
    options: Options
    manifest: Manifest
    weights: WeightSet


def tune(job: Job, request: Request, build: Build, save_to: files.PathLike | None, *, cached: bool) -> Tuning:
    if save_to is not None:
        saved_at(Path(save_to), job.target.name)  # Fails before the wait, if saving would.
    device = discovery.choose(request.device, requirements_of(job.target))
    threads = threads_for(job.manifest, request.threads)
    described = device.description + (f", threads={threads}" if device.kind == "cpu" else "")

    def measure() -> bytes:
        bench = Bench(device.name, requirements_of(job.target), threads, weight_bytes(job.manifest))
        with shown(), tempfile.TemporaryDirectory(prefix="fxkiln-") as folder, contextlib.closing(bench):
            return codec.encode(_measure(job, build, bench, Path(folder), request.seconds, described))

    conditions = codec.encode([job.target, job.options, described, request.seconds])
    key = cache.key("tune", job.imported, conditions) if cached else None
    found = codec.decode(Tuning, cache.fetch_or_build(key, measure))
    if save_to is not None:
        found.save(save_to)
    return found


def weight_bytes(manifest: Manifest) -> int:
    return sum(dtypes.byte_count(weight.type) for weight in manifest.weights.values())


def _measure(job: Job, build: Build, bench: Bench, folder: Path, budget: float, device: str) -> Tuning:
    start, target = time.monotonic(), job.target
    announce("tune", "listing candidates")
    subjects = driver.run_passes("subjects", job.imported, target, job.options)
    search = Search(bench, Compiler(target, job.options, folder))
    search.time_defaults(subjects, start + budget * _SEARCH_SHARE)
    # To compile the whole module twice takes about twice as long as all of this has.
    spent, racing = time.monotonic() - start, min(budget * _CONFIRMING_SHARE, _LONGEST_CONFIRMING_SECONDS)
    search.run(start + max(budget * _SEARCH_SHARE, budget - 2 * spent - racing), start + budget)

    found = search.found(target.name, device, target.defaults_from)
    if found.plans:
        speedup, objection = _confirm(job, build, found, bench, folder, racing)
        found = dataclasses.replace(found, speedup=speedup, discarded=objection)
    if found.discarded:
        defaults = (dataclasses.replace(k, plan=None, seconds=k.default_seconds) for k in found.kernels)
        found = dataclasses.replace(found, kernels=tuple(defaults))
    return dataclasses.replace(found, seconds=time.monotonic() - start)


def _confirm(
    job: Job, build: Build, found: Tuning, bench: Bench, folder: Path, seconds: float
) -> tuple[float | None, str]:
    targets = {"default": job.plain, "tuned": dataclasses.replace(job.target, plans=found.plans)}
    paths = [
        write_program(folder / f"{name}.vmfb", dataclasses.replace(build(each), fallback=None))
        for name, each in targets.items()
    ]
    announce("tune", f"timing the whole module with {len(found.plans)} new plans")
    types = {name: job.weights.declared[name].type for name in job.weights.names}
    with files.replacing(weights := folder / "weights.irpa") as file:
        archive.write(file, types, job.weights.chunks)
    try:
        return bench.race_modules(paths, weights, seconds)
    except Failure as failure:
        return None, f"the whole module could not be timed: {failure}"
