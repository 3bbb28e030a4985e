"""The dumps in examples/ are what examples/print_dumps.py prints, and compute its model."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from fxkiln._sources.dumps import read
from fxkiln.tools.cli import main

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="PyTorch 2.13 printed them")
def test_the_files_are_what_the_script_prints(tmp_path, run_python):
    # A process of its own, since the names of symbols and nodes depend on what was traced before.
    script = shutil.copy(EXAMPLES / "print_dumps.py", tmp_path)
    run_python("import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')", script)
    printed = {path.name: path.read_text() for path in tmp_path.glob("*.txt")}
    assert len(printed) == 3 and printed == {name: (EXAMPLES / name).read_text() for name in printed}


@pytest.mark.parametrize("name", ["mlp_block.txt", "mlp_block_exported.txt", "mlp_block_listing.txt"])
def test_each_computes_the_model(name, assert_close):
    model = runpy.run_path(str(EXAMPLES / "print_dumps.py"))["MlpBlock"]().requires_grad_(False)
    x, parameters = torch.randn(32, 64), list(model.parameters())
    weights = {
        "mlp_block_exported.txt": model.state_dict(),
        "mlp_block_listing.txt": {f"_param_constant{n}": value for n, value in enumerate(parameters)},
    }.get(name)
    graph = read(EXAMPLES / name, weights=weights)
    assert_close(graph.evaluate([x] if weights else [x, *parameters]).outputs, model(x))


def test_the_examples_of_the_manual(monkeypatch, capsys):
    monkeypatch.chdir(EXAMPLES.parent)
    blocks = dict(re.findall(r"(?s)```(sh|python)\n(.*?)```", Path("docs/dumps.md").read_text()))
    for command in blocks["sh"].splitlines():
        assert main(shlex.split(command)[1:]) == 0
    exec(blocks["python"], {})
    assert "shape=(32, 64)" in capsys.readouterr().out
