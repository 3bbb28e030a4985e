"""The command line in this process, dumps of test programs, and a compiler with a fault in it."""

import shlex
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxkiln._compiler import pool
from fxkiln.tools import opt


@pytest.fixture
def command(command, tmp_path, monkeypatch):
    """Takes a whole line, as the reproducers print it, and keeps their files in the test's directory."""
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))

    def run(line, status=0):
        if line.startswith("fxkiln-opt "):
            return command(*shlex.split(line)[1:], status=status, program=opt.main)
        return command(*shlex.split(line.removeprefix("fxkiln ")), status=status)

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
