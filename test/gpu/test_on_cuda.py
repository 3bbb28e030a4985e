"""The kernel cases, the manual's examples, and whole dumps and models, on the CUDA double."""

import re
from pathlib import Path

import cuda_double
import pytest
import torch

import fxkiln
from fxkiln import _stages
from gpu_check.cases import CASES

ROOT = Path(__file__).parents[2]
ON_EVERY_DEVICE = (
    *("matmul_linear_f16", "matmul_unaligned_f32", "attention_causal_f16", "attention_biased_f32"),
    *("convolution_pooled_f16", "layer_norm_f16", "update"),
)

pytestmark = pytest.mark.usefixtures("declared_bounds")


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        *((name, "sm_90") for name in CASES),
        *((name, arch) for name in ON_EVERY_DEVICE for arch in ("sm_75", "sm_120")),
    ],
)
def test_a_kernel(name, arch, run_case, cuda_as):
    run_case(CASES[name], cuda_as(arch))


def test_a_guard_that_fails_in_many_blocks_is_reported(cuda):
    table, rows = torch.randn(5, 2), torch.zeros(5000, dtype=torch.int64)
    module = fxkiln.compile(lambda table, rows: table[rows], (table, rows), target=cuda)
    with pytest.raises(fxkiln.CallError, match="index out of range"):
        module(table, rows + 5)
    assert torch.equal(module(table, rows), table[rows])


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/models.md", "docs/training.md"])
def test_the_python_examples(page, cuda, tmp_path, monkeypatch):
    """As they are written, but with CUDA wherever they would compile for the CPU."""
    resolve = _stages.resolve_target
    monkeypatch.setattr(_stages, "resolve_target", lambda name: resolve(cuda if name == "cpu" else name))
    monkeypatch.chdir(tmp_path)
    scope = {}
    with cuda_double.counting() as counts:
        for block in re.findall(r"(?s)```python\n(.*?)```", (ROOT / page).read_text()):
            exec(block, scope)
    assert counts["warp_instructions"] and not counts["errors"]


def test_the_example_dump(cuda, command):
    assert "PASS" in command("check", ROOT / "examples/mlp_block.txt", "--target=cuda", "--calls=3").out


@pytest.mark.parametrize(
    "name",
    [
        "ffn_dynamo",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("bert_training", "dit_backward_repro", "bloom_listing", "swin_aot")
        ),
    ],
)
def test_a_reference_dump(name, shared, cuda, command):
    print(command("check", shared / "dumps" / f"{name}.txt", "--target", cuda, "--no-locate").out)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MiniLM-L6", "GPT-2", "ViT-S/16", "ResNet-18", "MobileNetV2"])
def test_a_benchmark_model(name, cuda, matches_eager):
    import suite

    torch.manual_seed(0)
    model, arguments = suite.MODELS[name]()
    matches_eager(model, *arguments, tol=1e-3, target=cuda)
