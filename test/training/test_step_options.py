"""Parameter groups, schedules, clipping, accumulation, mixed precision and dropout."""

import copy
import math
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_cases import Case, Eager, bert, classify, mlp

import fxkiln


def both(case, make_optimizer, clip=lambda parameters: None, **options):
    eager = Eager(case, make_optimizer, clip)
    optimizer = make_optimizer(case.model)
    return (
        eager,
        fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(8), **options),
        optimizer,
    )


class Mixed(nn.Module):
    """Frozen, tied and unused parameters."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 8).requires_grad_(False)
        self.first, self.second, self.unused, self.head = (nn.Linear(8, 8) for _ in range(4))
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(self.frozen(x)).tanh()).tanh())


def grouped(kind, other, **defaults):
    def make(model):
        parameters = list(model.parameters())
        groups = [{"params": parameters[:-2]}, {"params": parameters[-2:], **other}]
        return kind(groups, lr=0.01, **defaults)

    return make


@pytest.mark.parametrize(
    "make_optimizer",
    [
        grouped(torch.optim.AdamW, {"amsgrad": True, "maximize": True, "weight_decay": 0}, weight_decay=0.1),
        grouped(torch.optim.SGD, {"nesterov": True, "dampening": 0}, momentum=0.9, dampening=0.2),
    ],
    ids=["adamw", "sgd"],
)
def test_groups_under_a_schedule_of_rate_and_momentum(make_optimizer):
    case = Case(Mixed(), classify, mlp().batch)
    eager, step, optimizer = both(case, make_optimizer)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(each, [0.05, 0.01], total_steps=12)
        for each in (optimizer, eager.optimizer)
    ]
    with warnings.catch_warnings(action="error"):
        for _ in range(12):
            batch = case.batch(8)
            assert float(step(*batch)) == pytest.approx(float(eager(*batch)), rel=1e-4)
            for scheduler in schedulers:
                scheduler.step()
    eager.assert_same_updates(case.model.state_dict())
    assert case.model.second.weight is case.model.first.weight
    for state in (optimizer.state_dict(), step.optimizer_state_dict()):
        torch.testing.assert_close(
            state["state"], eager.optimizer.state_dict()["state"], rtol=1e-3, atol=1e-6
        )


def test_updates_are_part_of_the_kernels_that_make_the_gradients():
    case = mlp()
    step = both(case, lambda model: torch.optim.AdamW(model.parameters()))[1]
    for weight in ("0.weight", "2.weight"):
        (kernel,) = (d for d in step.report.dispatches if f"update of {weight}" in repr(d))
        assert kernel.flops > 0


def test_clipping_with_accumulation_and_a_flush():
    case, norms = mlp(), []

    def clip(parameters):
        parameters = list(parameters)
        norms.append(float(nn.utils.clip_grad_norm_(parameters, 0.4)))
        nn.utils.clip_grad_value_(parameters, 0.05)

    options = {"max_grad_norm": 0.4, "max_grad_value": 0.05, "accumulate": 3}
    eager, step, _ = both(case, lambda model: torch.optim.SGD(model.parameters(), 0.1, 0.9), clip, **options)
    for count in (3, 3, 2, 3, 3, 1):
        for _ in range(count):
            batch = case.batch(8)
            loss = case.loss_fn(eager.model, *batch)
            (loss / count).backward()
            assert float(step(*batch)) == pytest.approx(loss.item(), rel=1e-4)
        eager.update()
        step.flush()
        assert step.grad_norm == pytest.approx(norms[-1], rel=1e-4)
    assert min(norms) < 0.4 < max(norms)
    eager.assert_same_updates(case.model.state_dict())


@pytest.mark.parametrize(
    "make_case", [mlp, pytest.param(lambda: bert(layers=1), marks=pytest.mark.slow)], ids=["mlp", "bert"]
)
def test_bf16_autocast_keeps_f32_weights(make_case):
    case = make_case()
    eager, step, _ = both(
        case, lambda model: torch.optim.SGD(model.parameters(), 0.02), autocast=torch.bfloat16
    )
    differences = []
    for _ in range(5):
        batch = case.batch(8)
        differences.append(abs(float(step(*batch)) / float(eager(*batch)) - 1))
    assert 1e-6 < max(differences) < 5e-2
    assert all(parameter.dtype == torch.float32 for parameter in case.model.parameters())
    eager.assert_same_updates(case.model.state_dict(), tol=5e-2)


def test_f16_skips_overflows_and_scales_as_grad_scaler_does():
    case = mlp()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, growth_interval=3)
    options = {"autocast": torch.float16, "scaler": scaler}
    eager, step, optimizer = both(
        case, lambda model: torch.optim.Adam(model.parameters(), eps=1e-2), **options
    )
    skipped = 0
    for _ in range(16):
        batch, before = case.batch(8), copy.deepcopy(case.model.state_dict())
        with torch.autocast("cpu", torch.float16):
            loss = case.loss_fn(eager.model, *batch)
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(eager.optimizer)
        scaler.update()
        eager.optimizer.zero_grad()
        assert float(step(*batch)) == pytest.approx(loss.item(), rel=2e-2)
        assert step.scaler_state_dict() == scaler.state_dict()
        unchanged = all(torch.equal(value, before[name]) for name, value in case.model.state_dict().items())
        assert unchanged == (scaler.get_scale() < scale)
        skipped += unchanged
    assert 3 <= skipped <= 12
    assert {float(entry["step"]) for entry in optimizer.state.values()} == {16 - skipped}
    eager.assert_same_updates(case.model.state_dict(), tol=2e-2)


class Dropping(nn.Module):
    """Returns its masks: one kept for the backward pass, and one that is drawn again there."""

    def __init__(self):
        super().__init__()
        self.plain, self.recomputed = (nn.Parameter(torch.zeros(32, 32)) for _ in range(2))

    def forward(self, x):
        def masked(weight):
            out = nn.functional.dropout(weight - weight.detach() + x, 0.25)
            return out * out

        outs = masked(self.plain), checkpoint(masked, self.recomputed, use_reentrant=False)
        return sum(out.sum() for out in outs), [out != 0 for out in outs]


def masks_of(steps=3, **options):
    model, x = Dropping(), torch.ones(32, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    step = fxkiln.compile_step(model, lambda model, x: model(x), optimizer, x, **options)
    found = []
    for _ in range(steps):
        before = copy.deepcopy(model)
        masks = step(x)[1]
        for mask, old, new in zip(masks, before.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(old - new, mask * 2 / 0.75**2)
        found += masks
    return torch.stack(found)


def test_dropout_masks_are_seeded_new_each_step_and_the_same_backward():
    first = masks_of()
    assert first.float().mean() == pytest.approx(0.75, abs=0.03)
    assert len(first.unique(dim=0)) == len(first)
    assert not torch.equal(masks_of(), first)
    torch.manual_seed(0)
    assert torch.equal(masks_of(), first)
    assert torch.equal(masks_of(seed=5), masks_of(seed=5))


def test_dropout_masks_are_the_same_on_every_target(vulkan):
    assert torch.equal(masks_of(seed=5, target=vulkan), masks_of(seed=5))


def test_attention_with_dropout_has_the_gradient_of_its_own_mask():
    """With values that are the identity, the result shows the mask."""
    model = nn.ParameterList(torch.randn(2, 2, 8, 8) for _ in range(2))
    eager, target = copy.deepcopy(model), torch.randn(2, 2, 8, 8)

    def loss_fn(model, values):
        out = nn.functional.scaled_dot_product_attention(*model, values, dropout_p=0.5)
        return (out * target).sum(), out

    values = torch.eye(8).expand(2, 2, 8, 8)
    _, out = fxkiln.compile_step(model, loss_fn, torch.optim.SGD(model.parameters(), 1.0), values)(values)
    want = (eager[0] @ eager[1].mT / math.sqrt(8)).softmax(-1) * (out != 0) * 2
    (want * target).sum().backward()
    assert 0.3 < (out != 0).float().mean() < 0.7
    torch.testing.assert_close(out, want)
    for new, old in zip(model, eager, strict=True):
        torch.testing.assert_close(new, old - old.grad)
