"""Runs a program's kernels, and Triton's for the same work, on the CUDA double, and counts what they do."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

import cuda_double
import numpy as np
import torch
import triton
from cuda_double import driver_calls
from cuda_double.summarise_profile import launches
from triton.backends.compiler import GPUTarget

import fxkiln

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Peer:
    """A Triton kernel. It takes a pointer to each input, one to the result, and then `constants`."""

    name: str
    kernel: Any
    constants: Mapping[str, Any]
    grid: tuple[int, int]
    warps: int
    stages: int


@dataclass(frozen=True)
class Case:
    """A function of f16 tensors of `shapes`, with one result. `peers` is given 80 or 90.

    With `blocks`, only the first so many of each launch run, and their counts are scaled to the whole grid.
    Otherwise all run, and the results are compared with eager's.
    """

    function: Callable[..., torch.Tensor]
    shapes: Sequence[tuple[int, ...]]
    peers: Callable[[int], Sequence[Peer]]
    blocks: int | None = None


@dataclass
class Counts:
    instructions: float = 0  # Of whole warps, in PTX.
    wavefronts: float = 0  # Of shared memory, with those of wgmma and of copies.
    sectors: float = 0  # Of global memory, with those of copies.


@dataclass
class Comparison:
    ours: Counts
    peers: dict[str, Counts] = field(default_factory=dict)

    @property
    def ratios(self) -> Counts:
        """To whichever peer has the least of each."""
        columns = zip(*map(astuple, (self.ours, *self.peers.values())), strict=True)
        return Counts(*(own / min(others) for own, *others in columns))


@contextmanager
def _counted(blocks: int | None) -> Iterator[Counts]:
    counts, sampling = Counts(), {"blocks": blocks} if blocks else {}
    with tempfile.TemporaryDirectory() as folder, cuda_double.configured(**sampling):
        os.environ["CUDA_DOUBLE_PROFILE"] = str(path := Path(folder, "profile"))
        try:
            yield counts
        finally:
            del os.environ["CUDA_DOUBLE_PROFILE"]
        for heading, by_opcode in launches(path):
            _, name, _, *grid = heading.split()[:6]
            whole = math.prod(map(int, grid))
            # That kernel only copies host tensors to and from a graph.
            scale = 0 if name.startswith("relay") else whole / min(whole, blocks or whole)
            for opcode, totals in by_opcode.items():
                is_global = ".global" in opcode and ".shared" not in opcode
                counts.instructions += totals.runs * scale
                counts.sectors += totals.cost * scale * is_global
                counts.wavefronts += totals.cost * scale * (not is_global)


def _run_peer(peer: Peer, arch: int, inputs: Sequence[np.ndarray], like: np.ndarray) -> np.ndarray:
    pointers = peer.kernel.arg_names[: len(inputs) + 1]
    signature = dict.fromkeys(pointers, "*fp16") | dict.fromkeys(peer.constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(pointers))}
    source = triton.compiler.ASTSource(peer.kernel, signature, dict(peer.constants), aligned)
    options = {"num_warps": peer.warps, "num_stages": peer.stages}
    compiled = triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
    facts = compiled.metadata
    scratch = np.zeros(max(facts.global_scratch_size, 1) * math.prod(peer.grid), np.uint8)
    with driver_calls.context_of(0):
        addresses = [driver_calls.upload(array) for array in (*inputs, like, scratch, scratch)]
        kernel = driver_calls.load_kernel(compiled.asm["ptx"], facts.name)
        driver_calls.call("cuFuncSetAttribute", kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, facts.shared)
        driver_calls.launch(kernel, addresses, peer.grid, 32 * facts.num_warps, facts.shared)
        result = driver_calls.download(addresses[len(inputs)], like)
        for address in addresses:
            driver_calls.call("cuMemFree", address)
    return result


def compare(case: Case, target: str) -> Comparison:
    """`target` is cuda:sm_80 or cuda:sm_90a."""
    arch, random = int(target.removeprefix("cuda:sm_").removesuffix("a")), torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=random).half() for shape in case.shapes]
    shape = case.function(*(each.to("meta") for each in inputs)).shape
    results = {}
    with cuda_double.configured(arch=arch):
        module = fxkiln.compile(case.function, tuple(inputs), target=target)
        with _counted(case.blocks) as ours:
            results["fxkiln"] = module(*inputs).numpy()
        comparison = Comparison(ours)
        for peer in case.peers(arch):
            with _counted(case.blocks) as comparison.peers[peer.name]:
                arrays = [each.numpy() for each in inputs]
                results[peer.name] = _run_peer(peer, arch, arrays, np.zeros(shape, np.float16))
    if not case.blocks:
        want = case.function(*(each.float() for each in inputs)).numpy()
        for name, got in results.items():
            if not np.abs(got - want).max() <= _TOLERANCE * np.abs(want).max():
                raise AssertionError(f"the result of {name} is not eager's")
    return comparison
