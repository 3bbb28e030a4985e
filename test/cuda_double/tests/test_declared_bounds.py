"""From the compiler to the double, an overrun by one element is caught."""

from pathlib import Path

import cuda_double
import torch

import fxkiln
from fxkiln._compiler import pool

CALL = """
    import os, sys
    import fxkiln, numpy
    os.dup2(1, 2)
    try:
        fxkiln.load(sys.argv[1])(numpy.ones(7, numpy.float32))
    except fxkiln.Error as error:
        print("failed:", error, flush=True)
    os._exit(0)
"""


def test_a_kernel_that_overruns_a_dynamic_buffer_fails(cuda, run_python, tmp_path, monkeypatch):
    monkeypatch.setenv("FXKILN_CACHE", "off")
    graph = fxkiln.capture(lambda x: x + 1, (torch.ones(9),), dynamic_shapes=({0: torch.export.Dim("n")},))
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "Inputs/overrun"))
        pool.stop_workers()
        try:
            graph.lower(cuda).compile().save(tmp_path / "overrun.vmfb")
        finally:
            pool.stop_workers()
    # In a child, since IREE's device does not recover from a fault.
    printed = run_python(CALL, tmp_path / "overrun.vmfb", env=cuda_double.environment())
    assert "4 bytes at offset 28 of argument 0, which has 28" in printed
    assert "failed:" in printed
