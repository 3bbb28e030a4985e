"""How a process comes to have the double as its driver."""

import cuda_double
import pytest
import torch
from cuda_double import library

import fxkiln
from fxkiln._runtime import discovery


def test_a_module_runs_on_the_double(cuda, matches_eager):
    with cuda_double.counting() as counts:
        matches_eager(torch.nn.Linear(8, 8), torch.randn(4, 8), target=cuda)
    assert counts["warp_instructions"] > 0 and not counts["errors"]


def test_a_test_that_does_not_ask_sees_no_device():
    with pytest.raises(fxkiln.DeviceError):
        discovery.devices("cuda")


def test_the_devices_can_be_chosen(cuda_as):
    target = cuda_as("sm_120")
    with cuda_double.configured(devices=2):
        assert [device.target for device in discovery.devices("cuda")] == [target, target]


def test_a_child_process_gets_the_double(cuda, run_python):
    code = "from fxkiln._runtime import discovery; print(discovery.devices('cuda')[0].description)"
    assert run_python(code, env=cuda_double.environment(arch=75)) == "Test double sm_75\n"


def test_a_child_process_can_be_left_with_only_the_versioned_name(cuda, run_python):
    code = """
        import contextlib, ctypes
        for name in ("libcuda.so.1", "libcuda.so"):
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(name).cudaDoubleCounts
                print(name)
    """
    assert run_python(code, env=cuda_double.environment(only_versioned=True)) == "libcuda.so.1\n"


@pytest.mark.parametrize("compiler", ["no-such-compiler", "true", "false"])
def test_without_a_fit_compiler_the_reason_is_given(compiler, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(library.NoCompilerError, match=f"needs g.. 12 or later, and `{compiler}`"):
        library.built.__wrapped__()
