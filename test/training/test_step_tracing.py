"""What a model may do in its forward pass, and what is refused."""

import copy
import importlib.util
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from training_cases import Case, Eager, mlp

import fxkiln
from fxkiln._sources.step.pooling import max_pool2d


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm = nn.BatchNorm1d(8, momentum=None)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 3))
        self.register_buffer("assigned", torch.zeros(8))
        self.register_buffer("through_data", torch.zeros(8))
        self.carried = torch.zeros(8)

    def forward(self, x):
        x = Reversal.apply(self.first(x))
        x = self.norm((x + self.attention(x, x, x, need_weights=False)[0]).tanh().mean(1))
        self.assigned = 0.5 * self.assigned + x[0].detach()
        self.through_data.data = self.through_data + 0.1
        self.carried = self.carried + 0.1 * x[1].detach()
        self.last = x
        return self.head(x + self.assigned + self.through_data + self.carried)


def test_custom_gradients_hooks_assigned_state_and_outside_tensors():
    class_weights = torch.tensor([1.0, 2.0, 0.5])

    def loss_fn(model, batch):
        return F.cross_entropy(model(batch["x"]), batch["labels"], class_weights, label_smoothing=0.1)

    def make_batch(size):
        return ({"x": torch.randn(size, 5, 6), "labels": torch.randint(3, (size,))},)

    case = Case(Unusual(), loss_fn, make_batch)
    eager = Eager(case, lambda model: torch.optim.SGD(model.parameters(), 0.1))
    for model in (case.model, eager.model):
        model.first.bias.register_hook(lambda grad: 3 * grad)
    step = fxkiln.compile_step(
        case.model, loss_fn, torch.optim.SGD(case.model.parameters(), 0.1), make_batch(4)
    )
    assert not hasattr(case.model, "last")
    for size in (4, 4, 3, 4):
        batch = make_batch(size)
        assert float(step(*batch)) == pytest.approx(float(eager(*batch)), rel=1e-4)
        class_weights[0] += 1
        for model in (case.model, eager.model):
            model.carried = model.carried * 0.5
    eager.assert_same_updates(case.model.state_dict())
    torch.testing.assert_close(case.model.carried, eager.model.carried)


def test_a_parameter_outside_the_model_and_a_declared_length():
    model, temperature = nn.Linear(4, 4), nn.Parameter(torch.tensor(2.0))
    eager, eager_temperature = copy.deepcopy((model, temperature))
    step = fxkiln.compile_step(
        model,
        lambda model, x: (model(x.to("cuda")) / temperature).square().mean(),
        torch.optim.SGD([*model.parameters(), temperature], 0.5),
        (torch.randn(2, 5, 4),),
        dynamic_shapes=({1: torch.export.Dim("length")},),
    )
    x = torch.randn(2, 9, 4)
    step(x)
    (eager(x) / eager_temperature).square().mean().backward()
    torch.testing.assert_close(temperature, eager_temperature - 0.5 * eager_temperature.grad)
    torch.testing.assert_close(model.weight, eager.weight - 0.5 * eager.weight.grad)


def test_max_pooling_sends_each_gradient_where_eager_does():
    """Few distinct values, so that most windows have a tie, and some only -inf."""
    for kernel, stride, padding, ceil in itertools.product((2, 3, (3, 5)), (1, 2, 4), (0, 1), (False, True)):
        x = torch.tensor([-torch.inf, -torch.inf, 0.0, 1.0])[torch.randint(4, (2, 2, 9, 10))].requires_grad_()
        got, want = (pool(x, kernel, stride, padding, 1, ceil) for pool in (max_pool2d, F.max_pool2d))
        grad = torch.randn_like(want)
        assert torch.equal(got, want)
        torch.testing.assert_close(torch.autograd.grad(got, x, grad), torch.autograd.grad(want, x, grad))


class OwnStep(torch.optim.SGD):
    def step(self):
        return super().step()


def calls_backward(model, x, labels):
    (loss := model(x).sum()).backward()
    return loss


def warms_up(model, x, labels):
    model.calls = getattr(model, "calls", 0) + 1
    return model(x).sum() * min(model.calls / 100, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": torch.optim.RMSprop}, "not RMSprop"),
        ({"optimizer": OwnStep}, "not OwnStep"),
        ({"loss_fn": lambda model, x, labels: model(x)}, "one-element"),
        ({"loss_fn": lambda model, x, labels: model(x).sum().detach()}, "does not depend"),
        ({"loss_fn": lambda model, x: model(x).sum()}, "do not fit"),
        ({"loss_fn": calls_backward}, "calls backward"),
        ({"loss_fn": lambda model, x, labels: model(x).sum() if x.sum() > 0 else 0}, "could not trace"),
        ({"loss_fn": warms_up}, r"Python attributes \(calls\)"),
        ({"accumulate": 0}, "accumulate"),
        ({"autocast": torch.float64}, "autocast"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"target": "abacus"}, "abacus"),
    ],
)
def test_refusals_leave_the_model_alone(changes, message):
    case, options = mlp(), dict(changes)
    optimizer = options.pop("optimizer", torch.optim.SGD)(case.model.parameters())
    parameters = list(case.model.parameters())
    with pytest.raises(fxkiln.Error, match=message):
        fxkiln.compile_step(
            case.model, options.pop("loss_fn", case.loss_fn), optimizer, case.batch(4), **options
        )
    assert all(now is before for now, before in zip(case.model.parameters(), parameters, strict=True))
    assert all(parameter.grad is None for parameter in parameters)


def test_parameters_that_only_share_memory_are_refused():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = nn.Parameter(model[0].weight.data.t())
    with pytest.raises(fxkiln.CaptureError, match="share memory"):
        fxkiln.compile_step(
            model, lambda m, x: m(x).sum(), torch.optim.SGD(model.parameters()), torch.ones(2, 4)
        )


@pytest.mark.parametrize("name", ["case_backward_in_forward", "case_backward_and_optimizer"])
def test_training_inside_forward_is_refused_with_a_pointer(shared, name):
    spec = importlib.util.spec_from_file_location("cases", shared / "cases.py")
    spec.loader.exec_module(cases := importlib.util.module_from_spec(spec))
    model, args, _ = getattr(cases, name)()
    with pytest.raises(fxkiln.Error, match="compile_step"):
        fxkiln.compile(model, args)
