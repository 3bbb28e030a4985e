"""Candidates that are compiled when the bundle is built, and tuned where it runs, with no compiler."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fxkiln import _stages
from fxkiln._base import codec
from fxkiln._base.errors import DeviceError
from fxkiln._base.trials import Subject
from fxkiln._compiler import driver
from fxkiln._graph.graph import Graph
from fxkiln._runtime.module import threads_for
from fxkiln._runtime.program import CompiledProgram
from fxkiln._tuning import request, tuner
from fxkiln._tuning.bench import Bench
from fxkiln._tuning.kernel_trials import Trial
from fxkiln._tuning.search import Search
from fxkiln._tuning.supply import Compiler
from fxkiln.pipelines import parse_target

from .processes import Outcome


@dataclass(frozen=True)
class Carried:
    """A subject's trials are in the module of the same place in `modules`, in the order of its plans."""

    defaults_from: str
    subjects: tuple[Subject, ...]
    modules: tuple[str, ...]


def write(graph: Graph, stem: Path, target: str, options: Mapping[str, Any], candidates: int) -> bool:
    """Compiles about that many candidates beside `stem`, and says whether there were any."""
    resolved, settings = request.cautious(_stages.resolve_target(target)), _stages.resolve_options(options)
    imported = _stages.import_graphs({"main": graph})
    subjects = _shared_out(driver.run_passes("subjects", imported, resolved, settings), candidates)
    compiler, modules = Compiler(resolved, settings, stem.parent), []
    for number, subject in enumerate(subjects):
        modules.append(f"{stem.name}-trials{number}.vmfb")
        compiler.trials([(subject, plan) for plan in subject.plans])[0].module.rename(
            stem.with_name(modules[-1])
        )
    bare = tuple(dataclasses.replace(subject, text="") for subject in subjects)
    stem.with_suffix(".trials").write_bytes(codec.encode(Carried(resolved.defaults_from, bare, (*modules,))))
    return bool(subjects)


def _shared_out(subjects: Sequence[Subject], count: int) -> list[Subject]:
    """Nothing has been timed yet, so each gets candidates in proportion to its work."""
    claims = sorted(
        (-subject.work * subject.launches / place, number)
        for number, subject in enumerate(subjects)
        for place in range(1, len(subject.plans))
    )
    granted = [number for _, number in claims[:count]]
    return [
        dataclasses.replace(subject, plans=subject.plans[: 1 + granted.count(number)])
        for number, subject in enumerate(subjects)
        if number in granted
    ]


class _Supply:
    def __init__(self, carried: Carried, folder: Path) -> None:
        self._trials = {
            (subject.key, plan): Trial(plan, folder / module, f"trial{number}")
            for subject, module in zip(carried.subjects, carried.modules, strict=True)
            for number, plan in enumerate(subject.plans)
        }

    def trials(self, wanted: Sequence[tuple[Subject, str]]) -> list[Trial]:
        return [self._trials[subject.key, plan] for subject, plan in wanted]

    def neighbours(self, subject: Subject, plans: Sequence[str]) -> list[str]:
        return []


def tune(stem: Path, device: Mapping[str, Any], seconds: float, output: Path) -> Iterator[Outcome]:
    """Adds the winners to the file `output`."""
    start, carried = time.monotonic(), codec.decode(Carried, stem.with_suffix(".trials").read_bytes())
    manifest = CompiledProgram.read(stem.with_suffix(".vmfb")).manifest
    try:
        request.runnable(parse_target(manifest.requirements.target), manifest, device["name"], is_bare=False)
    except DeviceError as error:
        yield {"skipped": {"timing": str(error).splitlines()[0]}}
        return
    needs, threads = manifest.requirements, threads_for(manifest, None)
    with contextlib.closing(Bench(device["name"], needs, threads, tuner.weight_bytes(manifest))) as bench:
        search = Search(bench, _Supply(carried, stem.parent))
        search.time_defaults(carried.subjects, start + seconds)
        search.run(start + seconds, start + seconds)
    found = search.found(needs.target, device["description"], carried.defaults_from)
    found.save(output)
    before, after = (
        sum(getattr(k, n) * k.launches for k in found.kernels) for n in ("default_seconds", "seconds")
    )
    yield {
        "tuned": f"{len(found.plans)} of {len(found.kernels)} kernels gain after {found.tried} candidates: "
        f"{1e3 * before:.4g} ms become {1e3 * after:.4g}",
        "skipped": {each.key: each.reason for each in found.skipped},
        "rejected": [dataclasses.asdict(each) for each in found.rejected],
    }
    if found.rejected:
        yield {"problem": "; ".join(f"{each.plan}: {each.reason}" for each in found.rejected[:3])}
