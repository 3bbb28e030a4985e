"""Compiles a workload, verifies every contestant against eager, and times them in one run."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ... import _stages
from ..._base import dtypes, machine, sizes
from ..._base.errors import UsageError
from ..._base.progress import announce
from ..._compiler import pool
from ..._graph.eager import Reference
from ..._runtime import trees
from ..._runtime.module import Module
from ..._runtime.tensors import as_array
from .. import against_eager
from ..compare import Comparison, Update, compare, compare_updates, loss
from . import footprint
from .narrow_peers import NarrowPeers
from .peak import fma_contestant
from .peers import Peers, quietly
from .subject import Subject, Workload, as_tensor
from .timing import Contestant, Timing, interleave

PEERS = ("eager", "inductor", "onnxruntime", "openvino", "iree")

# A setting this many times slower than another of the same peer is timed only once.
_HOPELESS = 3.0
_PEAK = "FMA peak"
# Shapes, integers and the places of NaN must still be eager's.
_ANY_LOSS = 1e30


@dataclass
class Entry:
    """One contestant. It has a `timing` if it ran, and a `problem` unless it also matched eager.

    At a precision it has a `loss` against eager in f32, and a peer counts however large that is.
    """

    name: str
    setting: str = ""
    timing: Timing | None = None
    compile_seconds: float | None = None
    problem: str = ""
    loss: float | None = None

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setting})" if self.setting else self.name


@dataclass
class Result:
    source: str
    target: str
    device: str
    threads: int
    flops: int
    fxkiln: Entry
    peers: list[Entry] = field(default_factory=list)
    fma_peak_flops: float | None = None
    compile_peak_bytes: int = 0
    run_peak_bytes: int | None = None
    precision: str | None = None

    def best(self, name: str | None = None) -> Entry | None:
        """The fastest setting that matched eager, of one peer or of any."""
        timed = [
            (e.timing.median_seconds, n)
            for n, e in enumerate(self.peers)
            if e.timing and not e.problem and name in (None, e.name)
        ]
        return self.peers[min(timed)[1]] if timed else None

    @property
    def speedup(self) -> float | None:
        """The best peer's time over fxkiln's."""
        best, own = self.best(), self.fxkiln.timing
        return best.timing.median_seconds / own.median_seconds if best and best.timing and own else None

    @property
    def share_of_peak(self) -> float | None:
        own = self.fxkiln.timing
        return self.flops / own.median_seconds / self.fma_peak_flops if own and self.fma_peak_flops else None


def benchmark(
    workload: Workload,
    *,
    against: Sequence[str] = PEERS,
    target: str = "cpu",
    device: str | None = None,
    threads: int | None = None,
    seconds: float = 2.0,
    half_peers: bool = True,
    memory: bool = True,
    iree_flags: Sequence[str] = (),
    peer_files: Path | None = None,
    **options: Any,
) -> Result:
    """`seconds` is the time for each contestant. Without `half_peers`, peers run an f16 graph only in f32.

    At a precision, the peers keep their converted models in `peer_files` for a later run on this workload.
    """
    if unknown := [name for name in against if name not in PEERS]:
        raise UsageError(f"unknown peer {unknown[0]!r}; the peers are {', '.join(PEERS)}")
    threads = machine.core_count() if threads is None else threads
    graph, precision = workload.graph, options.get("precision")

    start = time.perf_counter()
    compiled = _stages.lower(graph, target, **{"cache": False, **options}).compile(iree_flags=iree_flags)
    own = Entry("fxkiln", compile_seconds=time.perf_counter() - start)
    compile_peak = pool.peak_bytes()
    module = compiled.load(device=device, weights=workload.weights or None, threads=threads)
    flops = sum(dispatch.flops for dispatch in compiled.report.dispatches if not dispatch.at_load)
    description = module._session.device.info.description
    result = Result(graph.source, compiled.report.target, description, threads, flops, own)
    result.compile_peak_bytes, result.precision = compile_peak, precision

    with tempfile.TemporaryDirectory(prefix="fxkiln-bench-") as directory, _torch_settings(threads):
        if memory:
            announce("measure memory")
            module.save(saved := Path(directory, "module.vmfb"))
            result.run_peak_bytes = footprint.peak_bytes(saved, threads, _symbols(workload))
        inputs = [as_tensor(value) for value in workload.inputs]
        # What a precision loses is the model's affair as much as a contestant's, so it is only reported.
        check = against_eager.EagerCheck(graph, module, workload.weights, tolerance=precision and _ANY_LOSS)
        own.problem = _first_problem(check(against_eager.copy_mutated(graph.signature, inputs)))
        own.loss = check.loss if precision else None
        if own.problem:
            return result

        contestants = {own.label: _own_contestant(module, inputs)}
        widths = [True, False][: 1 + (half_peers and not precision)] if workload.uses_half else [False]
        for widen in widths if against else ():
            subject, files = Subject(workload, widen=widen), peer_files or Path(directory)
            peers = (
                NarrowPeers(subject, threads, files, precision)
                if precision
                else Peers(subject, threads, files)
            )
            for name in dict.fromkeys(against):
                for builders in (peers.builders(name), peers.remedies(name)):
                    ran = _enter(builders, name, widen and not precision, workload, check, result)
                    contestants |= ran
                    if not ran or any(e.label in ran and not e.problem for e in result.peers):
                        break
        if module.device == "cpu" and not precision:
            contestants[_PEAK], peak_flops = fma_contestant(threads)
        hopeless = _hopeless(result.peers)
        timings = interleave({label: c for label, c in contestants.items() if label not in hopeless}, seconds)

    for entry in (own, *result.peers):
        entry.timing = timings.get(entry.label, entry.timing)
    if _PEAK in timings:
        result.fma_peak_flops = peak_flops / timings[_PEAK].fastest_seconds
    return result


@contextlib.contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    # Every subject has the same `forward`, and Dynamo runs a function in eager after a few recompiles.
    torch.compiler.reset()
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_num_threads(before)


def _symbols(workload: Workload) -> dict[str, int]:
    values = {spec.name: value for spec, value in zip(workload.specs, workload.inputs, strict=True)}
    return sizes.solve_partly(sizes.facts(workload.graph.signature, values))[0]


def _first_problem(comparisons: Sequence[Comparison]) -> str:
    return next((f"does not match eager: {c}" for c in comparisons if not c.ok), "")


def _own_contestant(module: Module, inputs: Sequence[Any]) -> Contestant:
    live = against_eager.copy_mutated(module.signature, inputs)
    arguments = trees.arguments(module.signature, live)
    has_state = any(weight.mutated for weight in module.signature.weights)

    def reset() -> None:
        for tensor, initial in zip(live, inputs, strict=True):
            if tensor is not initial:
                # Not by torch, whose threads would still be spinning on the cores during the call.
                np.copyto(as_array(tensor), as_array(initial))
        if has_state:
            module.reset_state()

    return Contestant(lambda: module(*arguments), reset)


def _enter(
    builders: Mapping[str, Callable[[], Contestant]],
    name: str,
    widen: bool,
    workload: Workload,
    check: against_eager.EagerCheck,
    result: Result,
) -> dict[str, Contestant]:
    """Sets up and verifies each setting of a peer, and records it in `result`."""
    contestants = {}
    for setting, build in builders.items():
        entry = Entry(name, ", ".join(filter(None, [setting, "in f32" if widen else ""])))
        result.peers.append(entry)
        announce("set up", entry.label)
        try:
            with quietly():
                start = time.perf_counter()
                contestant = build()
                entry.compile_seconds = time.perf_counter() - start
                contestant.reset()
                start = time.perf_counter()
                values = contestant.call()
                first_call = time.perf_counter() - start
            assert check.reference is not None
            if not against_eager.seeds(workload.graph.signature):
                entry.problem = _first_problem(_verify(values, workload, check.reference, check.tolerance))
                if result.precision:
                    wanted = [each for each in check.reference.outputs if isinstance(each, torch.Tensor)]
                    entry.loss = loss(zip(values, wanted, strict=False))
        except Exception as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            entry.problem = f"{type(error).__name__}: {' '.join(lines[:2])}"[:200]
        else:
            entry.timing, contestants[entry.label] = Timing.of([first_call]), contestant
    return contestants


def _verify(
    values: Sequence[Any], workload: Workload, reference: Reference, tolerance: float
) -> list[Comparison]:
    wanted = [output for output in reference.outputs if isinstance(output, torch.Tensor)]
    mutated = [n for n, spec in enumerate(workload.specs) if spec.mutated]
    if len(values) != len(wanted) + len(mutated):
        raise ValueError(f"it returns {len(values)} tensors, not {len(wanted) + len(mutated)}")
    arrays = [as_array(value) for value in values]
    comparisons = [
        compare(f"output {n}", got, want, tolerance, dtypes.name_of(got.dtype))
        for n, (got, want) in enumerate(zip(arrays, wanted, strict=False))
    ]
    updates = {
        f"update of {workload.specs[n].name}": Update(
            as_array(workload.inputs[n]).astype(got.dtype, copy=False), got, reference.inputs[n]
        )
        for n, got in zip(mutated, arrays[len(wanted) :], strict=True)
    }
    return comparisons + compare_updates(updates, tolerance)


def _hopeless(entries: Sequence[Entry]) -> set[str]:
    times = [(entry, entry.timing.median_seconds) for entry in entries if entry.timing and not entry.problem]
    # A first call also pays for lazy set-up, which a second of margin covers.
    return {
        entry.label
        for entry, own in times
        if any(other.name == entry.name and own > _HOPELESS * rival + 1.0 for other, rival in times)
    }
