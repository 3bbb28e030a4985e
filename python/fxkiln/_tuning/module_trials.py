"""Races a whole module with its tuned plans against the same with its defaults."""

import copy
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._base import dtypes
from .._runtime import archive
from .._runtime.device import Device
from .._runtime.module import Module
from .._runtime.program import CompiledProgram
from .._runtime.sampling import RandomWeights, random_inputs
from .._runtime.session import Session
from .._runtime.tensors import as_array
from .._runtime.weights import WeightSet
from .kernel_trials import clock_for
from .operands import mismatch
from .statistics import FEWEST_PAIRS, Timed, is_surely_below, ratios

# Each kernel has been held to its own tolerance. A deep net of narrow types magnifies their roundings.
_TOLERANCE = 0.1
_ROUNDS = 4


def race(device: Device, paths: Sequence[Path], weights: Path, seconds: float) -> tuple[float | None, str]:
    """How many times as fast the second module is as the first, and why it must not be kept, if so."""
    programs = [CompiledProgram.read(path) for path in paths]
    manifest = programs[0].manifest
    chosen = WeightSet(manifest.weights).filled_from_file(archive.index(archive.WeightFile.open(weights)))
    for name, signature in manifest.entry_points.items():
        chosen = chosen.filled_from(RandomWeights(signature, manifest.samples[name], chosen.missing))
    stored = chosen.on_file()
    modules = [Module(Session(program, device, stored, seed=0)) for program in programs]

    pairs = []
    for name, signature in manifest.entry_points.items():
        inputs = random_inputs(signature, manifest.samples[name])
        calls = [_Call(module, name, inputs, device) for module in modules]
        for want, got in zip(*(call.float_results() for call in calls), strict=True):
            if fault := mismatch(got, want, _TOLERANCE):
                return None, f"with the others, in @{name} {fault}"
        pairs.append((calls[0].timed, calls[1].timed))
    return _verdict(pairs, seconds)


def _verdict(pairs: Sequence[tuple[Timed, Timed]], seconds: float) -> tuple[float, str]:
    """Some entry point must be surely faster, and none may seem slower than noise would explain."""
    found: list[list[float]] = [[] for _ in pairs]
    for _ in range(_ROUNDS):
        for own, pair in zip(found, pairs, strict=True):
            own += ratios(*pair, math.ceil(2 * FEWEST_PAIRS / _ROUNDS), seconds / _ROUNDS / len(pairs))
    speedup = 1 / statistics.geometric_mean(map(statistics.median, found))
    if any(is_surely_below([-ratio for ratio in own], -1) for own in found):
        return speedup, "the whole module was slower with the others"
    if speedup <= 1 or not any(is_surely_below(own, 1) for own in found):
        return speedup, "the whole module was not surely faster with the others"
    return speedup, ""


class _Call:
    def __init__(self, module: Module, name: str, inputs: Sequence[Any], device: Device) -> None:
        self._function, self._clock = module[name], clock_for(device)
        signature, given = self._function.signature, iter(inputs)
        leaves = []
        for spec in signature.inputs:
            value = spec.value if spec.kind == "constant" else next(given)
            if spec.kind == "tensor" and (spec.used or spec.mutated):
                value = copy.copy(value) if device.is_host else module.to_device(value)
            leaves.append(value)
        self._leaves = leaves

    def _results(self) -> Any:
        return self._function.call_flat(self._leaves)

    def float_results(self) -> Iterator[np.ndarray]:
        for output, result in zip(self._function.signature.outputs, self._results(), strict=True):
            if output.type and output.type.dtype in dtypes.FLOATS:
                yield as_array(result).astype(np.float64 if output.type.dtype == "f64" else np.float32)

    def timed(self) -> float:
        start = self._clock()
        self._results()
        return self._clock() - start
