"""A model's checks of tensor values become guards, and its branches on them stay refused."""

import copy
from unittest import mock

import pytest
import torch
from torch import distributions, nn
from torch.export import Dim

import fxkiln


@pytest.fixture(scope="module", autouse=True)
def validating():
    """The first use of Dynamo turns this off for the whole process."""
    with mock.patch.object(distributions.Distribution, "_validate_args", True):
        yield


def require(condition, what):
    if not condition:
        raise ValueError(f"{what} is wrong")


def checked(x, total):
    total += 1
    assert not x.isnan().any()
    if (x > 100).any():
        raise ValueError(f"too large: {x}")
    for row in x[:2]:
        require(row.min().item() > -50, "the least value")
    assert torch.equal(x[0, :1], x[0, :1].round()), "not whole"
    return distributions.Normal(x, x[2].abs()).log_prob(x * 2)


FAILURES = [
    ((3, 1), torch.nan, r"AssertionError: assert not x.isnan\(\).any\(\)"),
    ((3, 1), 101, "ValueError: too large"),
    ((1, 2), -51, "the least value is wrong"),
    ((0, 0), 0.5, "not whole"),
    ((2, 0), 0, "Expected parameter scale"),
]


@pytest.fixture(scope="module")
def graph():
    return fxkiln.capture(
        checked, (torch.ones(5, 3), torch.zeros(())), dynamic_shapes=({0: Dim("n", min=4)}, {})
    )


def test_each_check_is_made_at_each_call(graph, each_target, assert_close):
    run = fxkiln.compile(graph, target=each_target)
    good, total = torch.arange(1.0, 22).view(7, 3), torch.zeros(())
    assert_close(run(good, total), checked(good, torch.zeros(())))
    for place, value, message in FAILURES:
        bad = good.clone()
        bad[place] = value
        with pytest.raises(fxkiln.CallError, match=message):
            run(bad, total)
    assert total == 1


def waits(x):
    while x.sum() < 100:
        x = x * 2
    return x


def recovers(x):
    try:
        require(x.sum() > 0, "the sum")
    except ValueError:
        return -x
    return x


@pytest.mark.parametrize("model", [lambda x: x if x.sum() > 0 else -x, waits, recovers])
def test_a_branch_is_not_taken_for_a_check(model):
    with pytest.raises(fxkiln.CaptureError, match=r"(?s)depends on tensor values.*test_checks.py"):
        fxkiln.capture(model, (torch.ones(3),))


@pytest.mark.parametrize("check", [lambda x: require(x.all(), "x"), lambda x: require(not x.any(), "x")])
def test_a_later_error_is_not_blamed_on_a_check(check):
    def model(x):
        check(x)
        raise KeyError("later")

    with pytest.raises(fxkiln.CaptureError, match="KeyError"):
        fxkiln.capture(model, (torch.ones(3),))


def test_a_stock_transformer_takes_any_mask(matches_eager):
    model = nn.Transformer(16, 2, 1, 1, 24, batch_first=True).eval()
    causal, other = nn.Transformer.generate_square_subsequent_mask(9), torch.randn(9, 9)
    x = torch.randn(2, 9, 16)
    matches_eager(model, x, x + 1, causal, causal, also=[(x, x + 1, causal.T, other)])


def test_a_step_that_fails_a_check_changes_nothing(assert_close):
    def loss_fn(model, x, actions):
        return -distributions.Categorical(logits=model(x)).log_prob(actions).mean()

    model, batch = nn.Linear(4, 3), (torch.randn(6, 4), torch.randint(3, (6,)))
    eager = copy.deepcopy(model)
    step = fxkiln.compile_step(model, loss_fn, torch.optim.SGD(model.parameters(), 0.1), batch)
    with pytest.raises(fxkiln.CallError, match="Expected parameter logits"):
        step(batch[0] * torch.nan, batch[1])
    assert_close(step(*batch), loss_fn(eager, *batch).detach())
