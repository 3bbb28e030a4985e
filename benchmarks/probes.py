"""Measurements of single properties: matmul rate, dynamic sizes, and how costs grow."""

import time
from collections.abc import Callable
from typing import Any

import suite
import torch
import transformers
from torch import Tensor
from torch.nn import functional

import fxkiln
from fxkiln._base import machine
from fxkiln._diagnose.bench.peak import fma_contestant
from fxkiln._diagnose.bench.profile import profile
from fxkiln._diagnose.bench.timing import Contestant, interleave

Record = dict[str, Any]

_MATMULS = ((128, 384, 1536), (128, 1024, 4096), (197, 1536, 384), (4900, 512, 2048), (2048, 2048, 2048))


def _verify(got: Tensor, want: Tensor) -> None:
    if not (got - want).abs().max() <= 1e-3 * want.abs().max():
        raise SystemExit("a result does not match eager")


def _medians(calls: dict[str, Callable[[], Any] | Contestant], seconds: float) -> dict[str, float]:
    contestants = {
        name: call if isinstance(call, Contestant) else Contestant(call) for name, call in calls.items()
    }
    return {name: timing.median_seconds for name, timing in interleave(contestants, seconds).items()}


def _matmul(rows: int, depth: int, columns: int, seconds: float) -> dict[str, list[float]]:
    layer, x = torch.nn.Linear(depth, columns, bias=False), torch.randn(rows, depth)
    packed, plain = fxkiln.compile(layer, (x,)), fxkiln.compile(functional.linear, (x, layer.weight))
    _verify(packed(x), layer(x))
    _verify(plain(x, layer.weight), layer(x))
    peak, peak_flops = fma_contestant(machine.core_count())
    calls = {"weights packed": lambda: packed(x), "weights as an argument": lambda: plain(x, layer.weight)}
    contestants = {name: Contestant(call) for name, call in {**calls, "eager": lambda: layer(x)}.items()}
    flops = dict.fromkeys(contestants, 2 * rows * depth * columns) | {"FMA peak": peak_flops}
    return {
        name: [flops[name] / timing.median_seconds, flops[name] / timing.fastest_seconds]
        for name, timing in interleave(contestants | {"FMA peak": peak}, seconds).items()
    }


def matmuls(seconds: float) -> Record:
    """FLOP/s by M x K x N, of the median call and of the fastest."""
    return {" x ".join(map(str, shape)): _matmul(*shape, seconds) for shape in _MATMULS}


def dynamic_sizes(seconds: float) -> Record:
    """Seconds of MiniLM-L6 at 1 x 128, compiled for that size and for every batch and length."""
    model, (x,) = suite.minilm()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    static, dynamic = (
        fxkiln.compile(model, (x,)),
        fxkiln.compile(model, (x.repeat(2, 1),), dynamic_shapes=(sizes,)),
    )
    _verify(dynamic(x), model(x))
    return _medians({"static": lambda: static(x), "dynamic": lambda: dynamic(x)}, seconds)


def growth(seconds: float) -> Record:
    """Compile seconds by layers, and the workspace bytes of attention by tokens."""
    compile_seconds, workspace = {}, {}
    for layers in (1, 6, 60):
        model = transformers.LlamaModel(suite.llama_config(layers)).eval()
        start = time.perf_counter()
        fxkiln.capture(model, (torch.zeros(1, 64, dtype=torch.int64),)).lower(cache=False).compile()
        compile_seconds[layers] = time.perf_counter() - start
    for tokens in (512, 5120):
        layer = torch.nn.TransformerEncoderLayer(256, 4, 512, batch_first=True).eval()
        graph = fxkiln.capture(layer, (torch.randn(1, tokens, 256),))
        workspace[tokens] = graph.lower().report.workspace_bytes
    del compile_seconds[1]  # It only warms the imports up.
    return {"compile_seconds": compile_seconds, "workspace_bytes": workspace}


def guards(seconds: float) -> Record:
    """The share of a call that the kernels which check indices take, for the models that have any."""
    shares = {}
    for name in ("MiniLM-L6", "GPT-2"):
        model, arguments = suite.MODELS[name]()
        timed = profile(fxkiln.capture(model, arguments), arguments, seconds=seconds)
        shares[name] = (
            sum(k.seconds for k in timed.kernels if k.dispatch.kind == "guard") / timed.call_seconds
        )
    return shares


PROBES = {probe.__name__: probe for probe in (matmuls, dynamic_sizes, growth, guards)}
