"""Calls that overlap on one module, and clones."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import fxkiln
from fxkiln._runtime.session import Session


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.first, self.second = (
            torch.nn.Embedding(50, 32),
            torch.nn.Linear(32, 64),
            torch.nn.Linear(64, 8),
        )

    def forward(self, ids):
        return self.second(self.first(self.table(ids)).softmax(0))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total += x
        return self.layer(self.total), torch.rand(4)


@pytest.fixture(scope="module")
def encoder():
    model = Encoder().requires_grad_(False)
    return model, fxkiln.capture(model, (torch.arange(9),), dynamic_shapes=({0: torch.export.Dim("n")},))


def meeting(monkeypatch, count):
    """Calls wait inside their lanes until `count` are there. Gives an event for each, and the lanes."""
    barrier, arrived, sessions, prepare = (
        threading.Barrier(count),
        threading.Semaphore(0),
        set(),
        Session.prepare,
    )

    def wait(session):
        sessions.add(session)
        arrived.release()
        barrier.wait(120)
        prepare(session)

    monkeypatch.setattr(Session, "prepare", wait)
    return arrived, sessions


def test_calls_overlap_in_lanes_that_share_the_weights(encoder, each_target, assert_close, monkeypatch):
    model, graph = encoder
    module = fxkiln.compile(graph, target=each_target)
    assert module.max_concurrent_calls >= 2
    module.max_concurrent_calls = 3
    arrived, sessions = meeting(monkeypatch, 3)
    inputs, futures = [torch.arange(n) for n in (3, 40, 17)], []
    with ThreadPoolExecutor(3) as pool:
        for ids in inputs:
            futures.append(pool.submit(module, ids))
            assert arrived.acquire(timeout=120)
    assert_close([future.result() for future in futures], [model(ids) for ids in inputs])
    assert len(sessions) == 3 and len({id(each._constants) for each in sessions}) == 1

    alive = [weakref.ref(each) for each in sessions]
    sessions.clear()
    gc.disable()
    del module, futures
    freed = [each() is None for each in alive]
    gc.enable()
    assert all(freed)


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("calls", [2_000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_many_calls_from_eight_threads_with_bad_ones_among_them(encoder, assert_close, threads, calls):
    model, graph = encoder
    module = fxkiln.compile(graph, threads=threads)
    module.max_concurrent_calls = 3
    inputs = [np.random.default_rng(n).integers(50, size=n) for n in (1, 2, 7, 30, 64, 200, 5000)]
    wanted = [module(ids) for ids in inputs]
    assert_close(wanted, [model(torch.tensor(ids)).numpy() for ids in inputs])
    bad = [np.array([3, 50]), np.zeros(3, np.float32), np.zeros((2, 2), np.int64), None]

    def work(seed, count):
        for pick in np.random.default_rng(seed).integers(len(inputs) + len(bad), size=count):
            if pick < len(inputs):
                assert np.array_equal(module(inputs[pick]), wanted[pick])
            else:
                with pytest.raises(fxkiln.CallError):
                    module(bad[pick - len(inputs)])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8), [calls // 40] * 8))
        gc.collect()
        before = resident_bytes()
        list(pool.map(work, range(8, 16), [calls // 8] * 8))
        gc.collect()
        growth = resident_bytes() - before
    assert 1 <= len(module._lanes._others) <= 2
    assert growth < 16 << 20


def test_a_lane_that_cannot_be_made_leaves_calls_taking_turns(encoder, monkeypatch):
    def fail(session):
        raise fxkiln.DeviceError("out of memory")

    module = fxkiln.compile(encoder[1])
    monkeypatch.setattr(Session, "twin", fail)
    module._session.callers.add(0)
    with pytest.warns(UserWarning, match="at most 1 calls.*out of memory"):
        assert module(np.arange(3)).shape == (3, 8)
    assert module.max_concurrent_calls == 1


def test_calls_that_update_an_argument_take_turns_unless_asked():
    module = fxkiln.compile(lambda x: x.add_(1), (torch.zeros(3),))
    assert module.max_concurrent_calls == 1
    module.max_concurrent_calls = 2
    with pytest.raises(fxkiln.UsageError, match="from 1"):
        module.max_concurrent_calls = 0


def test_a_clone_shares_the_weights_and_copies_the_state(each_target, assert_close):
    model, x = Counter().requires_grad_(False), torch.ones(8)
    module = fxkiln.compile(model, (x,), target=each_target)
    assert module.max_concurrent_calls == 1
    with pytest.raises(fxkiln.UsageError, match="clone"):
        module.max_concurrent_calls = 2
    module(x)
    clones = [module.clone(seed=seed) for seed in (1, 1, 2)]
    assert all(each._session._constants is module._session._constants for each in clones)
    assert_close(module(5 * x)[0], model.layer(6 * x))
    del module
    gc.collect()

    results = [clone(n * x) for n, clone in enumerate(clones)]
    assert_close([each[0] for each in results], [model.layer((1 + n) * x) for n in range(3)])
    assert torch.equal(results[0][1], results[1][1]) and not torch.equal(results[0][1], results[2][1])
    clones[0].reset_state()
    assert not clones[0].get_state()["total"].any() and clones[1].get_state()["total"].all()
