"""What a call costs on CUDA, counted by the double, and that the savings change no result."""

import copy
import functools
import gc
import random
import subprocess
import sys
from pathlib import Path

import cuda_double
import numpy as np
import pytest
import torch
from cuda_tensors import Foreign
from torch import nn

import fxkiln
from fxkiln._runtime.cuda import layout, memory
from fxkiln._runtime.cuda.graphs import MOST_GRAPHS


def tokens(seed, length=8):
    return torch.randint(20, (2, length), generator=torch.Generator().manual_seed(seed))


def cost(counts):
    kinds = ("replay", "wait", "launch", "copy", "fill", "allocate", "free", "instantiate")
    return {kind: counts[kind] for kind in kinds if counts[kind]}


@pytest.mark.parametrize("where", ["host", "device"])
def test_a_repeated_call_is_one_graph_and_one_wait(static_transformer, transformer, where, assert_close):
    module = static_transformer.load()
    inputs = [tokens(seed) if where == "host" else module.to_device(tokens(seed)) for seed in range(5)]
    with cuda_double.counting() as first:
        module(inputs[0])
    for seed, ids in enumerate(inputs):
        with cuda_double.counting() as counts:
            result = module(ids)
        assert cost(counts) == {"replay": 1, "wait": 1}
        assert_close(np.asarray(result), transformer(tokens(seed)))
        del result
    assert first["write_combined"] == 0


@pytest.mark.parametrize("where", ["host", "device"])
def test_one_kernel_allocates_nothing_either(add_one, where):
    module, x = add_one.load(), np.arange(1000, dtype=np.float32)
    given = x if where == "host" else module.to_device(x)
    for _ in range(2):
        module(given)
    with cuda_double.counting() as counts:
        module(given)
    assert cost(counts) == {"replay": 1, "wait": 1}


def test_later_calls_leave_earlier_results_alone(dynamic_transformer, transformer, assert_close):
    module, results = dynamic_transformer.load(), []
    for seed, length in enumerate([3, 3, 3, 17, 3, 3, 17, 17, 40, 3]):
        ids = tokens(seed, length)
        results += [(module(ids), ids), (module(module.to_device(ids)), ids)]
    for got, ids in results:
        assert_close(np.asarray(got), transformer(ids))


def test_a_size_gets_a_graph_only_when_it_recurs(dynamic_transformer):
    module = dynamic_transformer.load()
    module(tokens(0, 20))
    made = []
    for length in (5, 6, 5, 5, 6):
        with cuda_double.counting() as counts:
            module(tokens(0, length))
        made.append((counts["instantiate"], counts["replay"], counts["wait"]))
    assert made == [(0, 0, 1), (0, 0, 1), (1, 1, 1), (0, 1, 1), (1, 1, 1)]


def test_ten_thousand_calls_at_varying_sizes_hold_bounded_memory(dynamic_transformer):
    gc.collect()
    graphs_before, sizes = cuda_double.live_graphs(), random.Random(0)
    module, held = dynamic_transformer.load(), []
    with cuda_double.configured(dry=1), cuda_double.counting() as counts:
        for call in range(10_000):
            ids = np.zeros((2, sizes.randint(2, 400)), np.int64)
            module(module.to_device(ids) if call % 2 else ids)
            if call % 2000 == 1999:
                held.append(cuda_double.live_bytes())
    assert max(held) <= 1.05 * held[0]
    assert cuda_double.live_graphs() - graphs_before <= MOST_GRAPHS
    assert counts["instantiate"] < 300
    assert counts["allocate"] < 200


def test_guards_and_state_survive_replay(lookup_for_cuda, make_lookup, assert_close):
    module, model = lookup_for_cuda.load(), make_lookup().requires_grad_(False)
    total, on_device = torch.zeros(4, 2).T, module.to_device(torch.zeros(2, 4))
    want = torch.zeros(2, 4)
    for ids in ([1, 2], [3, 4], [1, 9], [5, 0], [-5, 0], [2, 2]):
        for mine in (total, on_device):
            if 0 <= min(ids) <= max(ids) < 9:
                module(torch.tensor(ids), mine)
            else:
                with pytest.raises(fxkiln.CallError, match="out of range"):
                    module(torch.tensor(ids), mine)
        if 0 <= min(ids) <= max(ids) < 9:
            model(torch.tensor(ids), want)
        assert_close((total, on_device.numpy()), (want, want))
    assert module.get_state() == {"calls": 8}


def test_tensors_too_large_for_the_block_are_used_where_they_lie(cuda, monkeypatch, assert_close):
    def chain(small, large):
        large.add_(small.sum())
        return large.softmax(0).cumsum(1).softmax(1), small.flip(0).cumsum(0)

    monkeypatch.setattr(layout, "_HOST_BYTES", 1024)
    monkeypatch.setattr(layout, "_RELAYED_BYTES", 1024)
    monkeypatch.setattr("fxkiln._runtime.cuda.device._STAGING_BYTES", 1000)
    module = fxkiln.compile(chain, (torch.ones(5), torch.ones(30, 20)), target=cuda)
    kept = []
    for call in range(12):
        small, large = torch.randn(5), torch.randn(30, 20)
        given = [Foreign(small), Foreign(large)] if call % 2 else [small, large.clone()]
        got = module(*given)
        kept.append((got, chain(small, large)))
        assert_close(given[1].whole() if call % 2 else given[1], large)
    for got, want in kept:
        assert_close(tuple(map(np.asarray, got)), want)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, functools.partial(torch.optim.AdamW, eps=1e-3)])
def test_a_training_step_is_one_graph(cuda, optimizer, assert_close):
    def loss_of(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))
    eager, batch = copy.deepcopy(model), (torch.randn(6, 8), torch.randint(3, (6,)))
    step = fxkiln.compile_step(model, loss_of, optimizer(model.parameters(), lr=0.05), batch, target=cuda)
    theirs = optimizer(eager.parameters(), lr=0.05)
    for _ in range(4):
        with cuda_double.counting() as counts:
            loss = step(*batch)
        theirs.zero_grad()
        (want := loss_of(eager, *batch)).backward()
        theirs.step()
        assert_close(loss, want.detach())
    assert cost(counts) == {"replay": 1, "wait": 1}


def test_idle_memory_is_bounded(add_one, monkeypatch):
    monkeypatch.setattr(memory, "_IDLE_BYTES", 1 << 20)
    module = add_one.load()
    x, before = module.to_device(np.zeros(1 << 16, np.float32)), cuda_double.live_bytes(0)
    with cuda_double.configured(dry=1):
        results = [module(x) for _ in range(40)]
    assert cuda_double.live_bytes(0) - before >= 40 << 18
    del results
    assert cuda_double.live_bytes(0) - before < 2 << 20


def test_idle_memory_is_given_up_when_memory_is_short(add_one):
    module = add_one.load()
    module.to_device(np.zeros(8 << 20, np.uint8))
    with cuda_double.configured(capacity=cuda_double.live_bytes(0) + (1 << 20)):
        assert module.to_device(np.ones(5 << 20, np.uint8)).numpy().all()
        with pytest.raises(fxkiln.DeviceError, match="OUT_OF_MEMORY"):
            module.to_device(np.zeros(64 << 20, np.uint8))
    assert module(np.ones(3, np.float32)).tolist() == [2, 2, 2]


def test_iree_run_module_runs_a_cuda_module(lookup_for_cuda, make_lookup, tmp_path, assert_close):
    lookup_for_cuda.save(tmp_path / "m.vmfb")

    def run(ids):
        command = [Path(sys.executable).with_name("iree-run-module"), "--device=cuda", "--function=main"]
        command += [
            "--module=m.vmfb",
            "--parameters=model=m.irpa",
            f"--input=2xi64={ids}",
            "--input=2x4xf32=0",
        ]
        return subprocess.run(
            [*command, "--output=@y.npy"],
            cwd=tmp_path,
            env=cuda_double.environment(),
            capture_output=True,
            text=True,
        )

    assert run("3,1").returncode == 0
    assert_close(np.load(tmp_path / "y.npy"), make_lookup()(torch.tensor([3, 1]), torch.zeros(2, 4)).detach())
    assert "out of range" in run("3,9").stderr
