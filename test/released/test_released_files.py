"""Modules, weights, a step and a checkpoint that release 0.1.0 wrote open, and give eager's values."""

import platform
from pathlib import Path

import pytest
import released_models as models
import torch
from released_models import STEPS_TAKEN, WIDTH, batch, values, words

import fxkiln

INPUTS = Path(__file__).with_name("Inputs")


@pytest.fixture
def cpu():
    if platform.machine() != "x86_64":
        pytest.skip("the modules hold x86-64 code")


@pytest.fixture(params=models.TARGETS)
def path(request):
    request.getfixturevalue(request.param)
    return INPUTS / f"tagger_{request.param}.vmfb"


@pytest.fixture
def tagger():
    return models.filled(models.Tagger()).requires_grad_(False)


def test_entry_points_share_weights_and_state_at_any_size(path, tagger, assert_close):
    module = fxkiln.load(path)
    assert module.entry_points == ("main", "shift")
    # Sizes repeat, since a runtime may treat a later call at the same sizes differently.
    for count in (5, 5, 5, 1, 40, 5):
        assert_close(module(words(count)), tagger(words(count)))
        mine, theirs = values(count, WIDTH), values(count, WIDTH)
        assert_close(module["shift"](rows=mine), tagger.shift(theirs))
        assert_close(mine, theirs)
    assert_close(module.get_state(), {"total": tagger.total})


def test_device_tensors_small_and_large(path, tagger, assert_close):
    module = fxkiln.load(path)
    counts = (3, 3, 3, 3000)
    results = [module(module.to_device(words(count)))["scores"] for count in counts]
    for count, scores in zip(counts, results, strict=True):
        assert_close(scores.numpy(), tagger(words(count))["scores"])


def test_guards_still_guard(path):
    module = fxkiln.load(path)
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(torch.tensor([1, models.WORDS]))
    with pytest.raises(fxkiln.CallError, match="9000"):
        module(words(9001))
    assert not module.get_state()["total"].any()


def test_other_weights_fit_and_the_module_saves_again(path, tagger, tmp_path, assert_close):
    tagger.head.bias += 1
    tagger.total += 2
    fxkiln.load(path, weights=tagger.state_dict()).save(tmp_path / "again.vmfb")
    module = fxkiln.load(tmp_path / "again.vmfb")
    assert_close(module(words(4)), tagger(words(4)))
    assert_close(module.get_state(), {"total": tagger.total})


@pytest.mark.parametrize("name", [*(f"tagger_{kind}" for kind in models.TARGETS), "step"])
def test_a_module_can_be_inspected_without_its_device(name, command):
    assert models.TARGETS[name.partition("_")[2] or "cpu"] in command("inspect", INPUTS / f"{name}.vmfb").out


def trained_in_eager(batches):
    """The model, the optimiser and the losses."""
    (model, optimizer), losses = models.classifier(), []
    accumulate = models.STEP_OPTIONS["accumulate"]
    for number in range(batches):
        losses.append(models.loss_fn(model, *batch(number)))
        (losses[-1] / accumulate).backward()
        if (number + 1) % accumulate == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), models.STEP_OPTIONS["max_grad_norm"])
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer, losses


def test_a_checkpoint_holds_the_run(assert_close):
    checkpoint = fxkiln.read_checkpoint(INPUTS / "checkpoint.irpa")
    model, optimizer, _ = trained_in_eager(STEPS_TAKEN)
    assert (checkpoint.batches, checkpoint.extra) == (STEPS_TAKEN, models.EXTRA)
    torch.testing.assert_close(checkpoint.state_dict(), model.state_dict())
    torch.testing.assert_close(checkpoint.optimizer_state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("origin", ["the saved step", "the checkpoint"])
def test_training_goes_on_from(origin, request, assert_close):
    """Both were written between two updates, so the gradients that they hold count too."""
    if origin == "the saved step":
        request.getfixturevalue("cpu")
        step = fxkiln.load_step(INPUTS / "step.vmfb")
    else:
        model, optimizer = models.classifier()
        step = fxkiln.compile_step(model, models.loss_fn, optimizer, batch(0), **models.STEP_OPTIONS)
        assert step.load_checkpoint(INPUTS / "checkpoint.irpa") == models.EXTRA
    eager, _, losses = trained_in_eager(STEPS_TAKEN + 3)
    assert_close([step(*batch(STEPS_TAKEN + n)) for n in range(3)], losses[STEPS_TAKEN:])
    torch.testing.assert_close(step.state_dict(), eager.state_dict(), atol=1e-5, rtol=0)
    assert step.batches == STEPS_TAKEN + 3
