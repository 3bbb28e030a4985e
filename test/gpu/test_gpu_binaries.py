"""What can be checked with no device: ptxas assembles the PTX, and spirv-val accepts the SPIR-V."""

import functools

import pytest

import fxkiln
from fxkiln import _stages
from fxkiln.pipelines import gpu
from gpu_check import binaries, bundle

TARGETS = [*(f"cuda:{arch}" for arch in gpu.CUDA), *(f"vulkan:{profile}" for profile in gpu.VULKAN)]
QUICK = {
    "cuda:sm_90": (
        *(
            "narrow_types",
            "update",
            "layer_norm_f16",
            "scan",
            "scatter_atomic",
            "scatter_maximum",
            "scatter_i64",
            "scatter_i8",
            "scatter_f64",
            "rows_f64",
        ),
        *("large_matmul_f16", "large_matmul_f32", "large_causal_f16", "matmul_dynamic_bf16"),
    ),
    "cuda:sm_90a": ("large_matmul_f16", "large_matmul_shallow_f16"),
    "cuda:sm_75": ("matmul_unaligned_f16", "convolution_separable_f32"),
    "cuda:sm_120": ("matmul_dynamic_rows_f16",),
    "vulkan:nvidia": (
        "layer_norm_f16",
        "scatter_atomic",
        "scatter_f64",
        "join_alike",
        "remainders",
        "convolution_f16",
    ),
    "vulkan:amd": ("large_matmul_f16", "matmul_dynamic_bf16", "scan"),
    "vulkan:llvmpipe": ("matmul_transposed_f16",),
    "vulkan:portable": ("scalars", "scatter_i64", "large_matmul_f32", "attention_wide_f16"),
}


@functools.cache
def graph_of(name):
    return bundle.kernel_cases("cuda:sm_90a")[name].capture()


def examined(graphs, target, **options):
    tool = "ptxas" if target.startswith("cuda") else "spirv-val"
    if binaries.find_tool(tool) is None:
        pytest.skip(f"{tool} is not installed")
    findings = binaries.examine(_stages.lower(graphs, target, **options))
    assert findings.kernels
    assert findings.problems == []
    return findings


@pytest.mark.parametrize("target", QUICK)
def test_some_kernels(target):
    findings = examined({name: graph_of(name) for name in QUICK[target]}, target)
    for name, binary in findings.kernels.items():
        assert binary.uses_wgmma == ("_wgmma" in name)
        assert binary.uses_mma == ("mma_" in name or "_coop" in name)
        assert binary.shared_bytes > 0 or not name.startswith(("matmul", "attention"))


def test_padding_after_an_identifier_is_not_taken_for_a_header():
    """Alone in a module, this case's kernels have such padding."""
    graph = graph_of("gather")
    launched = {dispatch.kernel for dispatch in graph.lower("cuda:sm_90").report.dispatches}
    assert examined(graph, "cuda:sm_90").kernels.keys() == {*launched, f"relay_{len(launched)}"}


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel(target):
    chosen = bundle.kernel_cases(target)
    examined({name: graph_of(name) for name in chosen}, target, tf32=target == "cuda:sm_86")
    for name, case in chosen.items():
        kinds = {
            dispatch.kind.partition("_")[0] for dispatch in graph_of(name).lower(target).report.dispatches
        }
        assert case.kind in kinds, name


@pytest.mark.parametrize(
    "name",
    [
        "ffn_dynamo",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("dit_backward_repro", "swin_aot")),
    ],
)
def test_half_precision_dumps_use_tensor_cores(name, shared):
    findings = examined(fxkiln.read(shared / "dumps" / f"{name}.txt"), "cuda:sm_80")
    assert findings.tensor_core_flops >= 0.95 * findings.flops > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ffn_dynamo", "dit_backward_repro", "swin_aot"])
def test_half_precision_dumps_use_wgmma(name, shared):
    findings = examined(fxkiln.read(shared / "dumps" / f"{name}.txt"), "cuda:sm_90a")
    assert findings.wgmma_flops >= 0.9 * findings.flops > 0
