"""Several processes train one model, and a checkpoint can leave out what is frozen."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import fxkiln

STEPS, KILLED_AT = 9, 6


def network(seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 2000).requires_grad_(False), nn.Tanh(), nn.Linear(2000, 1))
    return model, torch.optim.AdamW(model[2].parameters(), lr=1e-3)


def batch(number, rank=0, ranks=1):
    x = torch.randn(12, 8, generator=torch.Generator().manual_seed(number)).chunk(ranks)[rank]
    return x, x.sin().sum(1, keepdim=True)


def loss_fn(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def eager_losses():
    (model, optimizer), losses = network(), []
    for number in range(STEPS):
        losses.append(loss_fn(model, *batch(number)))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def compiled(model, optimizer, **options):
    return fxkiln.compile_step(model, loss_fn, optimizer, batch(0), max_grad_norm=5.0, threads=1, **options)


def one_rank(rank, folder, form):
    """Prints its losses. The processes start from different weights, and the second dies in a first run."""
    folder, rank = Path(folder), int(rank)
    distributed.init_process_group("gloo", init_method=f"file://{folder}/{form}", rank=rank, world_size=2)
    model, optimizer = network(seed=rank)
    if form == "wrapped":
        step = compiled(nn.parallel.DistributedDataParallel(model), optimizer)
        step.load_checkpoint(folder / "run.irpa")
    else:
        step = compiled(model, optimizer, distributed=True)
    try:
        while step.batches < STEPS:
            if (form, rank, step.batches) == ("plain", 1, KILLED_AT):
                os.kill(os.getpid(), 9)
            print(json.dumps(float(step(*batch(step.batches, rank, 2)))), flush=True)
            if rank == 0:
                step.save_checkpoint(folder / "run.irpa", frozen=False)
    except fxkiln.DeviceError as error:
        sys.exit(str(error))


def two_ranks(folder, form):
    """The mean of their losses, and how each ended."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    ranks = [subprocess.Popen([sys.executable, __file__, str(n), folder, form], **pipes) for n in range(2)]
    try:
        printed = [each.communicate(timeout=600) for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    losses = torch.tensor([[json.loads(line) for line in out.splitlines()] for out, _ in printed])
    return losses.mean(0), [(each.returncode, err) for each, (_, err) in zip(ranks, printed, strict=True)]


@pytest.fixture(scope="module")
def broken_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, *two_ranks(folder, "plain")


def test_two_processes_follow_one_and_the_survivor_raises(broken_run, assert_close):
    _, losses, ((status, message), (killed, _)) = broken_run
    assert (status, killed) == (1, -9) and "another process of the run has failed" in message, message
    assert_close(losses, eager_losses()[:KILLED_AT])


def test_one_process_resumes_from_a_checkpoint_without_frozen_weights(broken_run, assert_close):
    path = broken_run[0] / "run.irpa"
    model, optimizer = network()
    assert set(fxkiln.read_checkpoint(path).state_dict()) == {"2.weight", "2.bias"}
    assert path.stat().st_size < model[0].weight.nbytes / 2
    step = compiled(model, optimizer)

    model[0].bias[7] += 1
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fxkiln.LoadError, match=r"other values for 0\.bias"):
        step.load_checkpoint(path)
    assert_close(dict(model.state_dict()), dict(before), 0)

    model.load_state_dict(network()[0].state_dict())
    step.load_checkpoint(path)
    assert_close([step(*batch(n)) for n in range(step.batches, STEPS)], list(eager_losses()[KILLED_AT:]))


@pytest.mark.slow
def test_two_processes_resume_under_distributed_data_parallel(tmp_path, assert_close):
    two_ranks(tmp_path, "plain")
    losses, endings = two_ranks(tmp_path, "wrapped")
    assert [status for status, _ in endings] == [0, 0], endings
    assert_close(losses, eager_losses()[KILLED_AT:])


def test_a_process_group_is_needed():
    with pytest.raises(fxkiln.UsageError, match="init_process_group"):
        compiled(*network(), distributed=True)


if __name__ == "__main__":
    one_rank(*sys.argv[1:])
