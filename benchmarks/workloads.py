"""Measures one model, dump or training step beside its peers."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import suite
import torch
import training

import fxkiln
from fxkiln._base import machine
from fxkiln._diagnose.bench.benchmark import benchmark
from fxkiln._diagnose.bench.narrow_peers import PEERS_AT
from fxkiln._diagnose.bench.subject import Subject, Workload
from fxkiln._diagnose.bench.timing import interleave
from fxkiln._graph.ranges import samples
from fxkiln._runtime.sampling import RandomWeights, random_inputs

Record = dict[str, Any]


def _workload(name: str, dumps: Path | None) -> tuple[Workload, float]:
    """With the seconds that it took to read or capture."""
    torch.manual_seed(0)
    if factory := (suite.MODELS | suite.OTHER_MODELS | suite.GROUPED_MODELS).get(name):
        model, arguments = factory()
        start = time.perf_counter()
        return Workload(fxkiln.capture(model, arguments), arguments, {}, model), time.perf_counter() - start
    assert dumps is not None
    start = time.perf_counter()
    graph = fxkiln.read(dumps / name)
    seconds = time.perf_counter() - start
    signature, ranges = graph.signature, samples(graph)
    missing = [weight.name for weight in signature.weights if weight.name not in graph.weights]
    return Workload(
        graph, random_inputs(signature, ranges), dict(RandomWeights(signature, ranges, missing))
    ), seconds


def inference(
    name: str, dumps: Path | None, against: Sequence[str], seconds: float, half_peers: bool, *, memory: bool
) -> Record:
    workload, reading = _workload(name, dumps)
    result = benchmark(workload, against=against, seconds=seconds, half_peers=half_peers, memory=memory)
    own = result.fxkiln
    if own.timing is None:
        raise SystemExit(f"{name}: fxkiln {own.problem}")
    peers = {peer: result.best(peer) for peer in against}
    inductor = [entry.compile_seconds for entry in result.peers if entry.name == "inductor"]
    return {
        "seconds": {"fxkiln": own.timing.median_seconds}
        | {peer: entry.timing.median_seconds for peer, entry in peers.items() if entry and entry.timing},
        "problems": {entry.label: entry.problem for entry in result.peers if entry.problem},
        "seconds_when_wrong": {
            e.name: e.timing.median_seconds for e in result.peers if e.timing and e.problem
        },
        "peers_only_in_f32": workload.uses_half and not half_peers,
        "share_of_peak": result.share_of_peak,
        # Only Inductor's first compile is cold.
        "compile_seconds": {
            "fxkiln": reading + (own.compile_seconds or 0),
            "inductor": next(iter(inductor), None),
        },
        "peak_bytes": {"fxkiln": result.run_peak_bytes, "eager": _eager_peak_bytes(workload)}
        if memory
        else {},
    }


def narrowed(
    name: str, dumps: Path | None, against: Sequence[str], seconds: float, precision: str, kept: Path | None
) -> Record:
    """`kept` holds the peers' converted models from one run to the next."""
    peers = [peer for peer in against if peer in PEERS_AT[precision]]
    options = {"precision": precision, "peer_files": kept, "cache": kept is not None}
    result = benchmark(_workload(name, dumps)[0], against=peers, seconds=seconds, memory=False, **options)
    if result.fxkiln.timing is None:
        raise SystemExit(f"{name}: fxkiln {result.fxkiln.problem}")
    best = {"fxkiln": result.fxkiln} | {peer: entry for peer in peers if (entry := result.best(peer))}
    return {
        "seconds": {who: entry.timing.median_seconds for who, entry in best.items() if entry.timing},
        "loss": {who: entry.loss for who, entry in best.items()},
        "settings": {e.label: [e.timing.median_seconds, e.loss] for e in result.peers if e.timing},
        "problems": {entry.label: entry.problem for entry in result.peers if entry.problem},
    }


def _eager_peak_bytes(workload: Workload) -> int:
    """A lower bound: a process with torch imported, the tensors, and what a call adds to them."""
    probe = "import torch; from fxkiln._base import machine; print(machine.peak_resident_bytes())"
    idle = int(subprocess.run([sys.executable, "-c", probe], capture_output=True, check=True).stdout)
    subject = Subject(workload, widen=False)
    inputs = subject.fresh_inputs()
    held = sum(tensor.nbytes for tensor in (*subject.parameters(), *subject.buffers(), *inputs))
    # Without f16 arithmetic such a graph is too slow to run, and it needs at least half of what f32 does.
    if workload.uses_half:
        subject = Subject(workload, widen=True)
        inputs = subject.fresh_inputs()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    before = machine.peak_resident_bytes()
    with torch.no_grad():
        subject(*inputs)
    return idle + held + (machine.peak_resident_bytes() - before) // (2 if workload.uses_half else 1)


def training_step(name: str, against: Sequence[str], seconds: float, *, memory: bool) -> Record:
    threads, peers = machine.core_count(), [peer for peer in against if peer in ("eager", "inductor")]
    timings = interleave(training.contestants(name, peers, threads), seconds)
    best: dict[str, float] = {}
    for variant, timing in sorted(timings.items(), key=lambda item: item[1].median_seconds):
        best.setdefault(variant.split()[0], timing.median_seconds)
    variants = {"fxkiln": "fxkiln", "eager": "eager fused"} if memory else {}
    return {
        "seconds": best,
        "peak_bytes": {who: training.peak_bytes(name, v, threads) for who, v in variants.items()},
    }
