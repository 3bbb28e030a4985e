"""A limit that cannot be worked round is reported when compiling. Each is lowered here to reach it."""

from dataclasses import replace

import pytest

from fxkiln.passes.codegen import limits
from fxkiln.pipelines import gpu
from fxkiln.tools import opt

LARGEST = """
func.func @main(%x: !torch.vtensor<[4096],f32>) -> !torch.vtensor<[],f32> {
  %axis = torch.constant.int 0
  %false = torch.constant.bool false
  %axes = torch.prim.ListConstruct %axis : (!torch.int) -> !torch.list<int>
  %y = torch.aten.amax %x, %axes, %false
    : !torch.vtensor<[4096],f32>, !torch.list<int>, !torch.bool -> !torch.vtensor<[],f32>
  return %y : !torch.vtensor<[],f32>
}
"""


@pytest.fixture
def refusal(command, tmp_path):
    (tmp_path / "largest.mlir").write_text(LARGEST)
    return lambda: command("largest.mlir", "--pipeline", "cuda:sm_80", program=opt.main, status=3).err


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ({"shared_bytes": 64}, "bytes of shared memory, and the target allows 64"),
        ({"most_threads": 32}, "threads in a workgroup, and the target allows 32"),
    ],
)
def test_limits_of_a_workgroup(refusal, monkeypatch, limit, message):
    monkeypatch.setitem(gpu.CUDA, "sm_80", replace(gpu.CUDA["sm_80"], **limit))
    assert message in refusal()


def test_tensors_of_an_entry_point(refusal, monkeypatch):
    monkeypatch.setattr(limits, "_MOST_REFERENCES", 1)
    assert "main needs 2 tensors as arguments and results, and the target allows 1" in refusal()
