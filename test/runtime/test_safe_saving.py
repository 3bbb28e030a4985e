"""A save loses nothing: not when it is killed, and not what other saves have left in the folder."""

import os
import random
import signal
import sys
import time

import pytest
import torch
from torch import nn

import fxkiln


@pytest.fixture(scope="module")
def versions():
    """Modules whose result is their number, in the list."""

    def returning(number):
        layer = nn.Linear(256, 256)
        nn.init.constant_(layer.bias, number)
        return fxkiln.compile(layer, (torch.zeros(1, 256),), threads=1)

    return [returning(number) for number in range(3)]


@pytest.fixture(scope="module")
def step():
    model = nn.Linear(256, 256)
    optimizer = torch.optim.Adam(model.parameters())
    return fxkiln.compile_step(model, lambda m, x: m(x).sum(), optimizer, (torch.ones(2, 256),), threads=1)


def version_at(path):
    return int(fxkiln.load(path, threads=1)(torch.zeros(1, 256))[0, 0])


def in_a_child(action):
    if not (child := os.fork()):
        try:
            action()
        finally:
            os._exit(0)
    return child


def save_until_rename(module, path, renames):
    def save():
        left = iter(range(renames, -9, -1))
        sys.addaudithook(lambda event, _: event == "os.rename" and not next(left) and os._exit(0))
        module.save(path)

    os.waitpid(in_a_child(save), 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("first", range(4))
def test_a_module_opens_after_a_kill_at_any_rename_and_after_another(versions, tmp_path, first):
    for second in range(5):
        versions[0].save(path := tmp_path / "model.vmfb")
        assert sorted(each.name for each in tmp_path.iterdir()) == ["model.irpa", "model.vmfb"]
        save_until_rename(versions[1], path, first)
        assert (kept := version_at(path)) == (first >= 2)
        save_until_rename(versions[2], path, second)
        assert version_at(path) in (kept, 2)


@pytest.mark.parametrize("kills", [10, pytest.param(200, marks=pytest.mark.slow)])
def test_kills_at_random_moments_lose_nothing(versions, step, tmp_path, kills):
    module, checkpoint, moments = tmp_path / "model.vmfb", tmp_path / "run.irpa", random.Random(0)

    def save_forever():
        while True:
            for version in versions:
                version.save(module)
                step.save_checkpoint(checkpoint)

    versions[0].save(module)
    step.save_checkpoint(checkpoint)
    for _ in range(kills):
        child = in_a_child(save_forever)
        time.sleep(moments.uniform(0.02, 0.1))
        assert version_at(module) in range(3), "a module also opens while it is being saved"
        os.kill(child, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        assert version_at(module) in range(3)
        assert fxkiln.read_checkpoint(checkpoint).batches == 0


def test_modules_of_one_stem_keep_their_own_weights(versions, tmp_path):
    versions[0].save(tmp_path / "model.100")
    with pytest.warns(UserWarning, match=r"holds the weights of model\.100.*model\.200\.irpa"):
        versions[1].save(tmp_path / "model.200")
    versions[2].save(tmp_path / "model.200")
    versions[1].save(tmp_path / "model.100")
    assert [version_at(tmp_path / name) for name in ("model.100", "model.200")] == [1, 2]


def test_modules_and_checkpoints_do_not_replace_each_other(versions, step, tmp_path):
    step.save_checkpoint(tmp_path / "run.irpa")
    step.save_checkpoint(tmp_path / "run.ckpt")
    with pytest.warns(UserWarning, match="is a checkpoint"):
        versions[1].save(tmp_path / "run.vmfb")
    with pytest.raises(fxkiln.UsageError, match="holds a checkpoint"):
        versions[1].save(tmp_path / "run.ckpt")
    for name, held in [("run.vmfb", "a module"), ("run.vmfb.irpa", "weights")]:
        with pytest.raises(fxkiln.UsageError, match=f"holds {held}"):
            step.save_checkpoint(tmp_path / name)
    assert version_at(tmp_path / "run.vmfb") == 1
    assert [fxkiln.read_checkpoint(tmp_path / name).batches for name in ("run.irpa", "run.ckpt")] == [0, 0]


def test_saving_again_keeps_permissions(versions, step, tmp_path):
    def save():
        versions[0].save(tmp_path / "model.vmfb")
        step.save_checkpoint(tmp_path / "run.irpa")

    save()
    modes = {"model.vmfb": 0o640, "model.irpa": 0o600, "run.irpa": 0o400}
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    save()
    assert {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == modes
