"""Every way of compiling works beside the others, and leaves PyTorch as it was."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import fxkiln

DUMP = Path(__file__).parents[2] / "examples" / "mlp_block.txt"


def stack(depth):
    return nn.Sequential(*[layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.Tanh())])


def test_compiling_in_threads(assert_close):
    x = torch.randn(4, 8)

    def captured(depth):
        model = stack(depth)
        graph = fxkiln.capture(model, (x,))
        graph.lower()
        assert_close(graph.evaluate([x]).outputs, [model(x)])

    def step():
        model = stack(1)
        want, optimizer = model(x).sum(), torch.optim.SGD(model.parameters(), lr=0.1)
        assert_close(fxkiln.compile_step(model, lambda m, x: m(x).sum(), optimizer, x)(x), want)

    def dynamo():
        assert_close(torch.compile(lambda x: x.sin() + 1, backend="fxkiln", fullgraph=True)(x), x.sin() + 1)

    call = nn.Module.__call__
    with ThreadPoolExecutor(7) as pool:
        jobs = [pool.submit(captured, depth) for depth in (6, 9, 12)]
        jobs += [pool.submit(job) for job in (step, dynamo, *[lambda: fxkiln.read(DUMP).lower()] * 2)]
    for job in jobs:
        job.result()
    assert nn.Module.__call__ is call
    assert not torch.compiler.is_compiling()
    captured(6)


@pytest.mark.slow
def test_the_first_use_may_be_in_several_threads(run_python):
    code = """
        import sys, torch, fxkiln
        from concurrent.futures import ThreadPoolExecutor
        jobs = (
            lambda: fxkiln.capture(torch.neg, (torch.ones(2),)),
            lambda: fxkiln.compile_step,
            lambda: fxkiln.read(sys.argv[1]),
        )
        with ThreadPoolExecutor(len(jobs)) as pool:
            print([job.exception() for job in [pool.submit(job) for job in jobs]])
    """
    assert run_python(code, DUMP).strip() == str([None] * 3)
