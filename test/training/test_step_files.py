"""Saved steps and checkpoints: training without PyTorch, surviving a kill, and refusing damage."""

import json
import signal

import numpy as np
import pytest
import torch
from torch import nn
from training_cases import mlp

import fxkiln
from fxkiln._runtime.training import progress

# Trains for 12 steps with a falling rate, saves after each, and may be killed half way through one save.
RUN = """
    import json, os, signal, sys
    sys.modules["torch"] = None
    import numpy as np
    import fxkiln
    from fxkiln._runtime import archive

    step, checkpoint, fatal = fxkiln.load_step(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    losses = step.load_checkpoint(checkpoint) if os.path.exists(checkpoint) else []
    write = archive.write

    def write_or_die(file, types, contents):
        def dying(name):
            if step.batches == fatal and name == list(types)[len(types) // 2]:
                file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            return contents(name)
        return write(file, types, dying)

    archive.write = write_or_die
    while step.batches < 12:
        x = np.random.default_rng(step.batches).normal(size=(8, 6)).astype(np.float32)
        losses.append(float(step(x, x[:, :3].argmax(1))))
        step.param_groups[0]["lr"] *= 0.9
        step.save_checkpoint(checkpoint, extra=losses)
    print(json.dumps(losses))
"""


def compiled():
    torch.manual_seed(0)
    case = mlp(nn.BatchNorm1d(16), nn.Dropout(0.1))
    optimizer = torch.optim.AdamW(case.model.parameters(), lr=0.1)
    return (
        case,
        optimizer,
        fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(8), accumulate=2),
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("step") / "step.vmfb"
    compiled()[2].save(path)
    return path


def test_a_run_killed_while_saving_resumes_to_the_same_losses(saved, run_python, tmp_path):
    whole = json.loads(run_python(RUN, saved, tmp_path / "whole.irpa", -1))
    run_python(RUN, saved, tmp_path / "run.irpa", 8, status=-signal.SIGKILL)
    assert fxkiln.read_checkpoint(tmp_path / "run.irpa").batches == 7  # Between two updates.
    assert len(list(tmp_path.iterdir())) == 3
    assert json.loads(run_python(RUN, saved, tmp_path / "run.irpa", -1)) == whole
    assert sum(whole[-4:]) < sum(whole[:4])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.irpa", "whole.irpa"]


def test_a_saved_step_goes_on_as_the_live_one_and_returns_to_pytorch(tmp_path):
    case, optimizer, step = compiled()
    for _ in range(3):
        step(*case.batch(8))
    step.save(tmp_path / "step.vmfb")
    loaded = fxkiln.load_step(tmp_path / "step.vmfb")
    for _ in range(3):
        batch = case.batch(8)
        assert torch.equal(loaded(*batch), step(*batch))
    extra = {"milestones": {3: 1}, "betas": (0.9, 0.99), "best": float("inf")}
    loaded.save_checkpoint(tmp_path / "run.irpa", extra)

    checkpoint, fresh = fxkiln.read_checkpoint(tmp_path / "run.irpa"), mlp(nn.BatchNorm1d(16), nn.Dropout())
    fresh_optimizer = torch.optim.AdamW(fresh.model.parameters())
    fresh.model.load_state_dict(checkpoint.state_dict())
    fresh_optimizer.load_state_dict(checkpoint.optimizer_state_dict())
    assert (checkpoint.batches, checkpoint.extra) == (6, extra)
    assert fresh_optimizer.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(fresh.model.state_dict(), case.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(fresh_optimizer.state_dict()["state"], optimizer.state_dict()["state"])

    other_case, other_optimizer, other = compiled()
    other.load_checkpoint(tmp_path / "run.irpa")
    torch.testing.assert_close(other_case.model.state_dict(), case.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_bad_checkpoint_is_refused_and_changes_nothing(saved, tmp_path, monkeypatch):
    step, path = fxkiln.load_step(saved), tmp_path / "run.irpa"
    step.save_checkpoint(path)
    good = path.read_bytes()
    for _ in range(2):
        step(*mlp().batch(8))
    before = step.state_dict()

    def refused(message, file=path):
        with pytest.raises(fxkiln.LoadError, match=message):
            step.load_checkpoint(file)

    with pytest.raises(fxkiln.UsageError, match="cannot save a set"):
        step.save_checkpoint(path, extra={1})
    assert path.read_bytes() == good
    path.write_bytes(good[:-100])
    refused("damaged")
    path.write_bytes(good[:300] + bytes([good[300] ^ 1]) + good[301:])
    refused("checksum")
    refused("not a checkpoint", saved.with_suffix(".irpa"))
    refused("cannot read", tmp_path / "absent")
    with monkeypatch.context() as patch:
        patch.setattr(progress, "FORMAT_VERSION", 3)
        patch.setattr(progress.Recipe, "is_distributed", property(lambda _: True, lambda *_: None))
        step.save_checkpoint(path)
    refused("format 3")
    case = mlp()
    optimizer = torch.optim.AdamW(case.model.parameters(), lr=0.01)
    fxkiln.compile_step(case.model, case.loss_fn, optimizer, case.batch(8)).save_checkpoint(path)
    refused("another kind of step")
    torch.testing.assert_close(step.state_dict(), before, rtol=0, atol=0)


def test_memory_is_flat_over_a_thousand_steps(saved, run_python):
    code = """
        import sys
        import numpy as np
        import fxkiln

        step, random = fxkiln.load_step(sys.argv[1], threads=2), np.random.default_rng(0)
        for count in (300, 1000):
            for _ in range(count):
                x = random.normal(size=(random.integers(200, 256), 6)).astype(np.float32)
                step(x, x[:, :3].argmax(1))
                step.param_groups[0]["lr"] *= 0.99
            print(open("/proc/self/statm").read().split()[1])
    """
    assert np.diff(list(map(int, run_python(code, saved).split()))) * 4096 < 256 << 10
