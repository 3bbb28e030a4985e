"""The bundle, end to end. On lavapipe it is also how the kernels are tested, under the validation layer."""

import json
import os
import subprocess
import sys
import zipfile

import pytest
import torch

import fxkiln
from gpu_check import bundle, cases

QUICK = [
    *cases.ELEMENTWISE,
    *cases.ROWS,
    *cases.SCATTERS,
    *("matvec", "matmul_linear_f32", "matmul_unaligned_f32", "matmul_siblings_f16", "matmul_deep_f32"),
    *("convolution_f32", "attention_causal_f32", "attention_biased_f32", "rows_f64"),
    *("convolution_separable_f32", "convolution_pooled_f32"),
]
SLOW = [name for name in cases.CASES if name not in QUICK]


def entries(names):
    for name in names:
        yield bundle.Entry(name, cases.CASES[name].capture())


def small_model():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU()).eval()
    return bundle.Entry("model", fxkiln.capture(model, (torch.randn(4, 16),)), timed=True)


def run(path, *options, env=os.environ):
    """As on a machine with only the IREE runtime, NumPy and PyTorch. Returns the process and its JSON."""
    absent = ("iree.compiler", "torch_mlir", "transformers", "safetensors", "onnxruntime")
    (path.parent / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))")
    output = path.with_suffix(".json")
    done = subprocess.run(
        [sys.executable, path, "-o", output, *options],
        env={**env, "PYTHONPATH": str(path.parent)},
        capture_output=True,
        text=True,
        cwd=path.parent,
    )
    text = output.read_text() if output.exists() else ""
    return done, json.loads(text) if text else None


def on_lavapipe(folder, target, env, chosen):
    bundle.build(folder / "check.pyz", target, chosen)
    done, result = run(folder / "check.pyz", "--against=eager", "--limit=3000", env=env)
    assert result, done.stderr
    return done.stdout + done.stderr, {entry["name"]: entry for entry in result["entries"]}


@pytest.fixture(scope="module")
def quick(tmp_path_factory, vulkan, validation):
    return on_lavapipe(tmp_path_factory.mktemp("quick"), vulkan, validation, [small_model(), *entries(QUICK)])


def assert_valid(printed):
    assert 'Insert instance layer "VK_LAYER_KHRONOS_validation"' in printed
    assert "Validation Error" not in printed
    assert "Validation Warning" not in printed


@pytest.mark.parametrize("name", QUICK)
def test_a_kernel_matches_eager(quick, name):
    outcome = quick[1][name]["check"]
    assert outcome.get("ok"), outcome["problem"]


def test_the_validation_layer_reports_nothing(quick):
    assert_valid(quick[0])


def test_a_model_is_timed_on_the_device(quick):
    assert quick[1]["model"]["check"]["ok"]
    assert quick[1]["model"]["time"]["milliseconds"].keys() == {"fxkiln", "eager"}


@pytest.mark.slow
def test_the_other_kernels(tmp_path, vulkan, validation):
    printed, outcomes = on_lavapipe(tmp_path, vulkan, validation, entries(SLOW))
    assert {name: entry["check"] for name, entry in outcomes.items() if not entry["check"].get("ok")} == {}
    assert_valid(printed)


@pytest.fixture(scope="module")
def for_cpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpu") / "check.pyz"
    sums = (
        cases.Case("elementwise", lambda x: x + 1, "8xf32"),
        cases.Case("elementwise", lambda x: x + 2, "8xf32"),
    )
    bundle.build(
        path, "cpu", [*(bundle.Entry(f"sum {n}", c.capture()) for n, c in enumerate(sums)), small_model()]
    )
    return path


def altered(path, folder, changes):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(folder / path.name, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, changes[name](source) if name in changes else source.read(name))
    return folder / path.name


def test_a_wrong_module_fails_the_check_and_the_others_still_run(for_cpu, tmp_path):
    done, result = run(altered(for_cpu, tmp_path, {"0.vmfb": lambda z: z.read("1.vmfb")}), "--against=eager")
    wrong, right, model = result["entries"]
    assert (done.returncode, result["ok"]) == (1, False)
    assert "8 of 8 elements differ" in wrong["check"]["problem"]
    assert right["check"]["ok"]
    assert model["time"]["milliseconds"].keys() == {"fxkiln", "eager"}


def test_what_the_time_limit_cuts_off_does_not_pass(for_cpu):
    done, result = run(for_cpu, "--limit=0", "--only=sum")
    assert done.returncode == 1
    assert [entry["check"] for entry in result["entries"]] == [
        {"problem": "not reached within the time limit"}
    ] * 2


def test_another_format_version_is_refused(for_cpu, tmp_path):
    later = {"index.json": lambda z: json.dumps(json.loads(z.read("index.json")) | {"version": 2})}
    done, result = run(altered(for_cpu, tmp_path, later))
    assert (done.returncode, result) == (2, None)
    assert "format version 2" in done.stderr


@pytest.mark.slow
def test_inductor_is_timed_too(for_cpu):
    done, result = run(for_cpu)
    assert done.returncode == 0, done.stdout + done.stderr
    assert result["entries"][-1]["time"]["milliseconds"].keys() == {"fxkiln", "eager", "inductor"}
