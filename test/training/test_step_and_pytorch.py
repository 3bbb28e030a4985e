"""A run moves between the step and PyTorch, where memory is shared and where it is not."""

import copy
import io

import pytest
import torch
from torch import nn
from training_cases import Eager, mlp

import fxkiln


@pytest.fixture(params=["cpu", "vulkan"])
def target(request):
    return request.getfixturevalue("vulkan") if request.param == "vulkan" else "cpu"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def eager_step(case, optimizer, batch):
    case.loss_fn(case.model, *batch).backward()
    optimizer.step()
    optimizer.zero_grad()


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


def test_each_side_sees_what_the_other_does(target):
    case = mlp(nn.BatchNorm1d(16))
    case.model[0].bias.requires_grad_(False)
    eager, optimizer = Eager(case, adamw), adamw(case.model)

    def train(run):
        for _ in range(2):
            batch = case.batch(8)
            run(batch)
            eager(*batch)

    train(lambda batch: eager_step(case, optimizer, batch))
    step = fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(8), target=target)
    train(lambda batch: step(*batch))
    eager.assert_same_updates(copy.deepcopy(case.model).state_dict())
    train(lambda batch: step(*batch))
    saved = through_a_file([case.model.state_dict(), optimizer.state_dict()])
    earlier = copy.deepcopy(eager)
    train(lambda batch: eager_step(case, optimizer, batch))
    train(lambda batch: step(*batch))
    for model in (case.model, eager.model):
        model[0].bias.data.add_(0.5)
        model[0].weight.data = model[0].weight.data * 0.5
    train(lambda batch: step(*batch))
    eager.assert_same_updates(step.state_dict())

    for loaders in [
        (case.model.load_state_dict, optimizer.load_state_dict),
        (step.load_state_dict, step.load_optimizer_state_dict),
    ]:
        for load, state in zip(loaders, copy.deepcopy(saved), strict=True):
            load(state)
        eager = copy.deepcopy(earlier)
        train(lambda batch: step(*batch))
        eager.assert_same_updates(case.model.state_dict())


def test_two_steps_take_turns_on_one_model(target):
    case = mlp()
    eager = Eager(case, lambda model: torch.optim.SGD(model[0].parameters(), 0.1))
    references = [eager.optimizer, torch.optim.SGD(eager.model[2].parameters(), 0.1)]
    steps = [
        fxkiln.compile_step(
            case.model, case.loss_fn, torch.optim.SGD(layer.parameters(), 0.1), case.batch(8), target=target
        )
        for layer in (case.model[0], case.model[2])
    ]
    for turn in range(6):
        batch, eager.optimizer = case.batch(8), references[turn % 2]
        eager.model.zero_grad()
        assert float(steps[turn % 2](*batch)) == pytest.approx(float(eager(*batch)), rel=1e-4)
    eager.assert_same_updates(case.model.state_dict())


def test_a_refused_call_changes_nothing():
    case = mlp(nn.LeakyReLU(0.1))
    optimizer = adamw(case.model)
    step = fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(8))
    x, labels = case.batch(8)
    step(x, labels)
    before = step.state_dict(), step.optimizer_state_dict()["state"]

    def refused(message, *batch):
        with pytest.raises(fxkiln.Error, match=message):
            step(*batch or (x, labels))

    refused("out of range", x, labels + 3)
    refused("labels", x, labels[:5])
    case.model.eval()
    refused(r"train\(\)")
    case.model.train()[0].bias.requires_grad_(False)
    refused("frozen")
    case.model[0].bias.requires_grad_(True)
    case.model[2].negative_slope = 0.2
    refused("negative_slope")
    case.model[2].negative_slope = 0.1
    optimizer.param_groups[0]["amsgrad"] = True
    refused("amsgrad")
    optimizer.param_groups[0]["amsgrad"] = False
    with pytest.raises(fxkiln.LoadError, match=r"lacks 3\.bias"):
        step.load_state_dict({name: value + 1 for name, value in before[0].items() if name != "3.bias"})
    torch.testing.assert_close(
        (step.state_dict(), step.optimizer_state_dict()["state"]), before, rtol=0, atol=0
    )
    assert step.batches == 1


def test_parameters_unfrozen_later_keep_their_own_bias_correction():
    case = mlp()
    eager, optimizer = Eager(case, adamw), adamw(case.model)
    for model in (case.model, eager.model):
        model[0].requires_grad_(False)
    eager(*(batch := case.batch(8)))
    eager_step(case, optimizer, batch)
    for model in (case.model, eager.model):
        model[0].requires_grad_(True)
    step = fxkiln.compile_step(case.model, case.loss_fn, optimizer, batch)
    for _ in range(3):
        step(*batch)
        eager(*batch)
    eager.assert_same_updates(case.model.state_dict())
    assert [float(optimizer.state[p]["step"]) for p in case.model.parameters()] == [3, 3, 4, 4]
