"""Twenty steps of whole models follow eager's, and compile for a GPU."""

import copy

import pytest
import torch
import training
from training_cases import MODELS, OPTIMIZERS, Eager, bert

import fxkiln

QUICK = {("bert", "adamw"), ("gpt2", "adam"), ("convnet", "nesterov")}


def follows_eager(case, optimizer, **options):
    eager = Eager(case, lambda model: OPTIMIZERS[optimizer](model.parameters()))
    own = OPTIMIZERS[optimizer](case.model.parameters())
    step = fxkiln.compile_step(case.model, case.loss_fn, own, case.batch(4), threads=2, **options)
    for size in [4] * 9 + [3] + [4] * 9 + [1]:
        batch = case.batch(size)
        assert float(step(*batch)) == pytest.approx(float(eager(*batch)), rel=1e-4)
    eager.assert_same_updates(case.model.state_dict())


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [
        pytest.param(model, optimizer, marks=[] if (model, optimizer) in QUICK else [pytest.mark.slow])
        for model in MODELS
        for optimizer in OPTIMIZERS
    ],
)
def test_on_the_cpu(model, optimizer):
    follows_eager(MODELS[model](), optimizer)


@pytest.mark.slow
def test_bert_on_lavapipe(vulkan):
    follows_eager(bert(), "adamw", target=vulkan)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["convnet", "bert", "gpt2"])
def test_compiles_for_cuda_without_a_device(model, tmp_path):
    case = MODELS[model]()
    optimizer, before = OPTIMIZERS["adamw"](case.model.parameters()), copy.deepcopy(case.model.state_dict())
    step = fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(4), target="cuda:sm_80")
    step.save(tmp_path / "step.vmfb")
    assert b".target sm_80" in (tmp_path / "step.vmfb").read_bytes()
    assert all(torch.equal(value, before[name]) for name, value in case.model.state_dict().items())


@pytest.mark.parametrize(
    ("model", "optimizer", "arch"),
    [
        pytest.param("bert", "adamw", "sm_90", marks=pytest.mark.slow),
        ("gpt2", "adam", "sm_120"),
        ("convnet", "nesterov", "sm_75"),
    ],
)
def test_on_cuda(model, optimizer, arch, cuda_as, declared_bounds):
    follows_eager(MODELS[model](), optimizer, target=cuda_as(arch))


def one_benchmark_step(name, target):
    """Returns the workload, whose model has taken the step, and eager after the same one."""
    work = training.workload(name)
    eager = Eager(work, lambda model: work.optimizer(model.parameters()))
    optimizer = work.optimizer(work.model.parameters())
    step = fxkiln.compile_step(work.model, work.loss_fn, optimizer, work.batch, target=target)
    assert float(step(*work.batch)) == pytest.approx(float(eager(*work.batch)), rel=1e-4)
    return work, eager


@pytest.mark.slow
def test_the_minilm_benchmark_step_on_cuda(cuda, declared_bounds):
    work, eager = one_benchmark_step("minilm-step", cuda)
    eager.assert_same_updates(work.model.state_dict())


@pytest.mark.slow
def test_the_resnet_benchmark_step_on_cuda(cuda, declared_bounds):
    """Rounding flips ReLUs, so eager's own updates are a few percent off. That sets the scale."""
    work, eager = one_benchmark_step("resnet18-step", cuda)
    wide = training.workload("resnet18-step")
    wide.model.double()
    exact = Eager(wide, lambda model: wide.optimizer(model.parameters()))
    exact(wide.batch[0].double(), wide.batch[1])

    def worst_error(model):
        return max(
            (model.state_dict()[name] - value).norm() / (value - exact.start[name]).norm()
            for name, value in exact.model.state_dict().items()
            if value.is_floating_point()
        )

    assert worst_error(work.model) < 2 * worst_error(eager.model)
