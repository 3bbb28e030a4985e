"""The examples and the manual's code, run as a user runs them."""

import copy
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[2]


def run(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("flags", [[], pytest.param(["--backend"], marks=pytest.mark.slow)])
def test_two_ranks_give_the_update_of_one_process(flags, tmp_path):
    script = ROOT / "examples/train_distributed.py"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run(
        *launcher,
        f"--master-port={port}",
        script,
        *flags,
        "--save",
        tmp_path / "model.pt",
        env=environment,
        timeout=600,
    )

    example = runpy.run_path(script)
    model = example["network"]()
    start = copy.deepcopy(model.state_dict())
    example["train"](model)
    for name, value in torch.load(tmp_path / "model.pt").items():
        update = model.state_dict()[name] - start[name]
        assert (value - start[name] - update).abs().max() <= 1e-3 * update.abs().max() > 0, name


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL):
        exec(block, scope)
    assert scope["step"].batches > 0


@pytest.mark.slow
def test_fine_tuning_reaches_the_accuracy_of_eager():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the pretrained model cannot be downloaded: {error}")
    ours, eager = (
        [float(x) for x in re.findall(r"([\d.]+)%", run(ROOT / "examples/finetune.py", *options))]
        for options in ([], ["--eager"])
    )
    assert ours[0] < 60 and ours[1] > 90
    assert ours[1] >= eager[1] - 2
