"""Compares many small programs with eager."""

import pytest
import torch
from fenced import fenced

import fxkiln
from fxkiln._diagnose.compare import TOLERANCES

HALVES = {torch.float16: "f16", torch.bfloat16: "bf16"}


@pytest.fixture
def check_cases(assert_close):
    """Compiles the cases as the entry points of one module, which is much quicker than one for each."""

    def check(cases, target="cpu"):
        threads = 2 if target == "cpu" else None
        graphs = {name: fxkiln.capture(function, inputs) for name, (function, inputs) in cases.items()}
        for name, graph in graphs.items():
            module = fxkiln.compile({name: graph}, target=target, threads=threads) if graph.weights else None
            if module is not None:
                compare(module, name, *cases[name])
        plain = {name: graph for name, graph in graphs.items() if not graph.weights}
        module = fxkiln.compile(plain, target=target, threads=threads) if plain else None
        for name in plain:
            compare(module, name, *cases[name])

    def compare(module, name, function, inputs):
        got = module[name](*map(fenced, inputs))
        want = function(*(x.float() if x.dtype in HALVES else x for x in inputs))
        got, want = ((got,), (want,)) if isinstance(got, torch.Tensor) else (got, want)
        tolerance = max((TOLERANCES[HALVES[x.dtype]] for x in inputs if x.dtype in HALVES), default=1e-4)
        assert_close(got, tuple(w.to(g.dtype) for g, w in zip(got, want, strict=True)), tolerance, name)

    return check
