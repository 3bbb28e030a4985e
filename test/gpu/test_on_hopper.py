"""cuda:sm_90a: the kernel cases, dumps and models on the double."""

import pytest
import torch

import fxkiln
from fxkiln._diagnose.against_eager import EagerCheck
from gpu_check.cases import HALVES
from gpu_check.hopper_cases import HOPPER

pytestmark = pytest.mark.usefixtures("declared_bounds")
QUICK = ("matmul_biased_f16", "matmul_residual_bf16", "matmul_projections_f16", "convolution_dilated_f16")
DUMPS = ("ffn_dynamo", "dit_backward_repro", "swin_aot")


def slow_but(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", slow_but(HOPPER, QUICK))
def test_a_kernel_on_wgmma(name, run_case, cuda_as):
    assert f"{HOPPER[name].kind}_wgmma" in run_case(HOPPER[name], cuda_as("sm_90a"))


@pytest.mark.slow
@pytest.mark.parametrize("name", HALVES)
def test_a_kernel_of_every_target(name, run_case, cuda_as):
    run_case(HALVES[name], cuda_as("sm_90a"))


@pytest.mark.slow
@pytest.mark.parametrize("name", DUMPS)
def test_a_dump(name, shared, cuda_as, command):
    print(
        command("check", shared / "dumps" / f"{name}.txt", "--target", cuda_as("sm_90a"), "--no-locate").out
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniLM-L6", "GPT-2", "ViT-S/16", "ResNet-18", "MobileNetV2"])
def test_a_benchmark_model_in_f16(name, cuda_as):
    import suite

    torch.manual_seed(0)
    model, arguments = suite.MODELS[name]()
    arguments = [x.half() if x.is_floating_point() else x for x in arguments]
    graph = fxkiln.capture(model.half(), tuple(arguments))
    module = graph.lower(cuda_as("sm_90a")).compile().load()
    assert any(dispatch.kind.endswith("_wgmma") for dispatch in module.report.dispatches)
    for comparison in EagerCheck(graph, module)(arguments):
        assert comparison.ok, str(comparison)
