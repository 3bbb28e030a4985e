"""`check` and `reduce` on compilers that were made to give wrong numbers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxkiln._compiler import driver
from fxkiln._decompose.registry import RULES


def deep_network(x, w, b):
    """1,000 operations. In one layer, neither exponential has a second user, so the rewrite applies."""
    for layer in range(100):
        h = (x @ w + b).tanh()
        up, down = h.exp(), x.sin().exp()
        x = torch.add(x, (up * down - (h if layer == 61 else up)).sigmoid(), alpha=0.02)
    return x


@pytest.fixture
def deep(dump, sabotage):
    """The number of the line that the rewrite spoils."""
    torch.manual_seed(0)
    lines = dump(deep_network, torch.randn(8, 16), torch.randn(16, 16) / 4, torch.randn(16)).splitlines()
    assert sum("torch.ops" in line for line in lines) == 1000
    sabotage("rewrite")
    return next(number for number, line in enumerate(lines, 1) if "mul_61: " in line)


@pytest.mark.slow
def test_check_names_the_node_and_the_pass_among_a_thousand_nodes(command, deep):
    fault = command("check graph.txt --input=@inputs.npz --json", status=1).json["fault"]
    assert (fault["node"], fault["op"], fault["line"]) == ("mul_61", "aten.mul.Tensor", deep)
    assert (fault["pass"], fault["skip"], fault["confirmed"]) == ("fuse-softmax", ["fuse-softmax"], True)
    assert fault["error"] > 0.1


def test_reduce_leaves_three_of_a_thousand_nodes_within_thirty_compiles(command, deep, monkeypatch):
    compiles, lower = [], driver.lower
    monkeypatch.setattr(
        driver, "lower", lambda *args, **options: compiles.append(1) or lower(*args, **options)
    )
    reduced = command("reduce graph.txt --input=@inputs.npz -o small.txt --json").json
    assert reduced["operations"] == ["exp_122", "exp_123", "mul_61"]
    assert reduced["compiles"] == len(compiles) <= 30
    assert f"# File: graph.txt:{deep}\n" in Path("small.txt").read_text()
    assert "FAIL" in command(f"{reduced['command']} --no-locate", status=1).out
    assert "PASS" in command(f"{reduced['command']} --skip=fuse-softmax").out


MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        spread = (self.linear(x).square() + 1).sqrt()
        self.total += spread.sum(0)
        return x.relu()

def make():
    torch.manual_seed(0)
    return Model(), (torch.randn(7, 8),), {"x": {0: torch.export.Dim("rows")}}
"""


@pytest.mark.slow
def test_a_fault_that_needs_a_dynamic_size_and_shows_only_in_the_state(command, sabotage):
    Path("model.py").write_text(MODEL)
    sabotage("rewrite")
    printed = command("check model.py:make", status=1).out
    assert "first wrong node: sqrt (aten.sqrt.default)" in printed
    assert re.search(r"at \S*model.py:11\n  model: in forward: spread = ", printed)
    assert "confirmed on the whole graph\nintroduced by: fuse-softmax\n" in printed

    reduced = command("reduce model.py:make -o small.txt --json").json
    assert reduced["operations"] == ["sqrt"]
    assert '"f32[rows, 8]"' in Path("small.txt").read_text()
    command(f"{reduced['command']} --no-locate", status=1)
    assert "tensor([[" in subprocess.check_output([sys.executable, "small.txt"], text=True, env={})


def test_a_wrong_decomposition_is_blamed_and_reduced_in_the_sources_terms(command, dump, monkeypatch):
    dump(lambda x: torch.nn.functional.hardswish(x.cos() * 4).sum(1).exp(), torch.randn(4, 4))
    monkeypatch.setitem(RULES, torch.ops.aten.hardswish.default, lambda x: x * x.sigmoid())
    fault = command("check graph.txt --json", status=1).json["fault"]
    assert (fault["node"], fault["pass"]) == ("hardswish", "decompose")
    assert command("reduce graph.txt -o small.txt --json").json["operations"] == ["hardswish"]


def test_no_pass_is_blamed_for_what_half_precision_loses(command, dump):
    dump(lambda x: (x.sin() + 1024).sort().values - 1024, torch.linspace(0, 1, 16).half())
    fault = command("check graph.txt --input=@inputs.npz --json", status=1).json["fault"]
    assert (fault["node"], fault["pass"]) == ("add", None)
    assert "--keep-f32" in fault["notes"][0]
    assert "PASS" in command("check graph.txt --input=@inputs.npz --keep-f32 add,sort").out
