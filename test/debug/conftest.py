"""The command line in this process, dumps of test programs, and a compiler with a fault in it."""

import json
import shlex
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxkiln._compiler import pool
from fxkiln.tools import cli


@dataclass
class Outcome:
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs `fxkiln LINE` in an empty directory, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def run(line, status=0):
        capsys.readouterr()
        actual = cli.main(shlex.split(line.removeprefix("fxkiln ")))
        outcome = Outcome(*capsys.readouterr())
        assert actual == status, outcome.out + outcome.err
        return outcome

    return run


@pytest.fixture
def dump(tmp_path):
    """Prints a function's graph into graph.txt, and saves its arguments in inputs.npz."""

    def write(function, *args, mode="fake"):
        graph = make_fx(function, tracing_mode=mode)(*args)
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        (tmp_path / "graph.txt").write_text(text := graph.print_readable(print_output=False))
        arrays = [
            a.view(torch.int16).numpy().view("V2") if a.dtype == torch.bfloat16 else a.numpy() for a in args
        ]
        np.savez(tmp_path / "inputs.npz", **dict(zip(names, arrays, strict=True)))
        return text

    return write


@pytest.fixture
def sabotage(monkeypatch, tmp_path_factory):
    """Every Python process started from now on, the compiler's included, has a fault in its passes."""

    def install(kind):
        pool.stop_workers()
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "Inputs"))
        monkeypatch.setenv("SABOTAGE", kind)
        # The cache is keyed by the compiler's files, and these faults are not in them.
        monkeypatch.setenv("FXKILN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / f"cache-{kind}"))

    yield install
    pool.stop_workers()
