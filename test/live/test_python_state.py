"""State that a model keeps in Python is refused, and a mere record is noted. Both are left as they were."""

import array
import collections
import functools
import itertools
import random
import types

import numpy as np
import pytest
import torch
from small_programs import Holding
from torch import nn

import fxkiln
from fxkiln._sources.live.reachable import is_users

TOTAL = 0


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Tally:
    calls = 0

    def __call__(self):
        type(self).calls += 1
        return self.calls


def counted(holder, key):
    holder[key] += 1
    return float(holder[key])


def bump(holder):
    holder.count += 1
    return holder.count


def bump_global(_):
    global TOTAL
    TOTAL += 1
    return TOTAL


def closure():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def with_default(seen=[]):  # noqa: B006
    seen.append(0)
    return len(seen)


def deep():
    return functools.reduce(lambda inner, _: {"in": [inner]}, range(6), [0])


def innermost(value):
    return value if isinstance(value, list) else innermost(value["in"][0])


# What a model holds, and how a call gets the next number from it.
HOLDERS = {
    "deque": (lambda: collections.deque(maxlen=3), lambda held: held.append(0) or len(held)),
    "set": (set, lambda held: held.add(len(held)) or len(held)),
    "Counter": (collections.Counter, lambda held: counted(held, "calls")),
    "array": (lambda: array.array("i", [0]), lambda held: counted(held, 0)),
    "bytearray": (lambda: bytearray(1), lambda held: counted(held, 0)),
    "NumPy": (lambda: np.zeros(2), lambda held: counted(held, 1)),
    "NumPy as a tensor": (lambda: np.zeros(2, "f"), lambda held: torch.from_numpy(np.add(held, 1, out=held))),
    "namespace": (lambda: types.SimpleNamespace(count=0), bump),
    "slots": (Slotted, bump),
    "class": (Tally, lambda held: held()),
    "closure": (closure, lambda held: held()),
    "default": (lambda: with_default, lambda held: held()),
    "global": (lambda: None, bump_global),
    "deep": (deep, lambda held: counted(innermost(held), 0)),
}
STREAMS = {
    "iterator": (lambda: itertools.count(1), next),
    "Random": (lambda: random.Random(0), lambda held: held.random()),
    "Generator": (lambda: np.random.default_rng(0), lambda held: held.random()),
    "np.random": (lambda: None, lambda _: np.random.rand()),
}


def holding(name, used):
    make, advance = (HOLDERS | STREAMS)[name]

    def forward(self, x):
        number = advance(self.held)
        return self.layer(x) * (number if used else 2)

    model = Holding(forward, layer=nn.Linear(2, 2))
    model.held = make()
    return model, advance


@pytest.mark.parametrize("name", HOLDERS | STREAMS)
def test_state_is_refused(name):
    model, advance = holding(name, used=True)
    with pytest.raises(fxkiln.CaptureError, match="keeps state between calls"):
        fxkiln.capture(model, (torch.ones(2),))
    if name in HOLDERS:
        assert (torch.as_tensor(advance(model.held)) == 1).all()


@pytest.mark.parametrize("name", ["deque", "NumPy", "slots"])
def test_a_record_is_noted(name):
    (note,) = fxkiln.capture(holding(name, used=False)[0], (torch.ones(2),)).notes
    assert "do not assign the model's held" in note


@pytest.mark.parametrize("name", ["deque", "NumPy as a tensor", "iterator"])
@pytest.mark.parametrize("place", ["model", "loss"])
def test_state_is_refused_in_a_step(name, place):
    stateful, _ = holding(name, used=True)
    model = stateful if place == "model" else stateful.layer
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    loss = (lambda m, x: m(x).sum()) if place == "model" else (lambda m, x: stateful(x).sum())
    with pytest.raises(fxkiln.CaptureError, match="keeps state between calls"):
        fxkiln.compile_step(model, loss, optimizer, torch.ones(3, 2))


def test_an_array_that_each_call_overwrites_gives_what_was_written():
    scratch = np.zeros(2, np.float32)

    def function(x):
        scratch[:] = 3
        return x * torch.from_numpy(scratch)

    graph = fxkiln.capture(function, (torch.ones(2),))
    assert graph.evaluate([torch.ones(2)]).outputs[0].tolist() == [3, 3]
    assert not scratch.any()


def test_a_tensor_that_is_written_inside_a_container_is_state():
    model = Holding(lambda self, x: self.sums[0].add_(x) * 2)
    model.sums = collections.deque([torch.zeros(2)])
    (total,) = fxkiln.capture(model, (torch.ones(2),)).evaluate([torch.ones(2)]).weights.values()
    assert (total.tolist(), model.sums[0].tolist()) == ([1, 1], [0, 0])


def test_a_change_to_a_container_among_the_arguments_is_noted():
    graph = fxkiln.capture(lambda x, past: past.append(x) or sum(past), (torch.ones(2), [torch.ones(2)]))
    assert graph.notes == ("calls do not change the caller's past",)


def test_hooks_that_a_first_call_installs_are_not_state(assert_close):
    def forward(self, x):
        if not self.installed:
            self.layer.register_forward_hook(lambda module, args, output: output + 1)
            self.installed = True
        return self.layer(x)

    model, x = Holding(forward, layer=nn.Linear(2, 2)), torch.ones(2)
    model.installed = False
    got = fxkiln.capture(model, (x,)).evaluate([x]).outputs
    assert_close(got, [model.layer(x) + 1])
    assert_close(got, [model(x)])


def test_a_lazy_mapping_is_not_made_to_load():
    class Lazy(dict):
        def items(self):
            raise AssertionError("it was asked")

    model = torch.nn.Linear(2, 2)
    model.registry = Lazy(first=1)
    assert fxkiln.capture(model, (torch.ones(2),)).notes == ()


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages", "project"])
def test_the_packages_of_another_environment_are_not_the_users_code(folder):
    function = eval(compile("lambda: 0", f"/elsewhere/{folder}/library.py", "eval"))
    assert is_users(function) == (folder == "project")
