"""Runs AArch64 modules under an emulator.

FXKILN_ARM_RUNNER is the command for an AArch64 `iree-run-module`, which IREE's runtime wheel for that
platform holds: for example `qemu-aarch64 -L /usr/aarch64-linux-gnu iree/_runtime_libs/iree-run-module`.
"""

import os
import shlex
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import fxkiln

RUNNER = shlex.split(os.environ.get("FXKILN_ARM_RUNNER", ""))


class EveryKernel(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(
            *(nn.Conv2d(3, 24, 3, 2), nn.BatchNorm2d(24), nn.ReLU(), nn.Conv2d(24, 40, 3, padding=1)),
            *(nn.Conv2d(40, 40, 3, padding=1, groups=40), nn.MaxPool2d(3, 2)),
        )
        self.layer = nn.TransformerEncoderLayer(40, 2, 67, activation="gelu", batch_first=True)

    def forward(self, x):
        y = self.layer(self.convolutions(x).flatten(2).transpose(1, 2))
        return (y.transpose(1, 2) @ y.half().float()).cumsum(-1)


class HalfAttention(nn.Linear):
    def forward(self, x):
        y = super().forward(x).bfloat16()
        return nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True).float()


@pytest.mark.skipif(not RUNNER, reason="FXKILN_ARM_RUNNER is not set")
@pytest.mark.parametrize(
    ("target", "is_half"), [("cpu:aarch64", False), ("cpu:neoverse-n1", False), ("cpu:neoverse-v1", True)]
)
def test_an_arm_module_matches_eager(tmp_path, assert_close, target, is_half):
    torch.manual_seed(0)
    model, x = HalfAttention(39, 21) if is_half else EveryKernel().eval(), torch.randn(2, 3, 45, 39)
    lowered = fxkiln.capture(model, (x,)).lower(target)
    assert ("attention_bf16" in {each.kind for each in lowered.report.dispatches}) == is_half
    lowered.compile().save(tmp_path / "m.vmfb")
    np.save(tmp_path / "x.npy", x.numpy())
    (weights,) = tmp_path.glob("*.irpa")
    flags = ["--module=m.vmfb", f"--parameters=model={weights}", "--input=@x.npy", "--output=@y.npy"]
    subprocess.run([*RUNNER, "--device=local-task", "--function=main", *flags], cwd=tmp_path, check=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x).detach(), 2e-2 if is_half else 1e-3)
