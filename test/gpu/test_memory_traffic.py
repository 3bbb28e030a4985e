"""How products on CUDA use shared memory and the cache, by the double's counts."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from cuda_double.summarise_profile import launches

import fxkiln

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("arch", "opcodes"), [("sm_80", ("ldmatrix", "cp.async.cg")), ("sm_90a", ("stmatrix",))]
)
def test_tiles_have_no_bank_conflicts(cuda_as, assert_close, monkeypatch, tmp_path, arch, opcodes):
    def products(x, y):
        return x @ y, x.T @ y.T

    x, y = torch.randn(2, 64, 64).half()
    module = fxkiln.compile(products, (x, y), target=cuda_as(arch))
    monkeypatch.setenv("CUDA_DOUBLE_PROFILE", str(tmp_path / "profile"))
    assert_close(module(x, y), tuple(each.half() for each in products(x.float(), y.float())))
    counted = [pair for _, by_opcode in launches(tmp_path / "profile") for pair in by_opcode.items()]
    for prefix in opcodes:
        costs = [(each.cost, each.least_cost) for opcode, each in counted if opcode.startswith(prefix)]
        assert costs and all(cost == least > 0 for cost, least in costs)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_bands_of_tiles_cover_a_result_of_any_height(cuda_as, assert_close, arch):
    y, sizes = torch.randn(16, 136).half(), ({0: torch.export.Dim("rows")}, None)
    module = fxkiln.compile(
        torch.mm, (torch.randn(70, 16).half(), y), target=cuda_as(arch), dynamic_shapes=sizes
    )
    for rows in (3, 1024, 1100, 2500):
        x = torch.randn(rows, 16).half()
        assert_close(module(x, y), (x.float() @ y.float()).half())


@pytest.mark.slow
@pytest.mark.skipif(find_spec("triton") is None, reason="pip install --no-deps triton")
def test_no_kernel_does_much_more_than_tritons():
    subprocess.run([sys.executable, ROOT / "benchmarks/against_triton.py"], check=True)
