"""The bundle, end to end. On lavapipe it is also how the kernels are tested, under the validation layer."""

import ctypes
import dataclasses
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import time
import zipfile

import cuda_double
import pytest
import torch

import fxkiln
from fxkiln._base import machine
from gpu_check import bundle, cases, narrow_layers, steps

QUICK = ["vectors", "matmul_siblings_f16", "attention_biased_f32", "matvec_int8"]
SLOW = [name for name in cases.CASES | narrow_layers.SMALL if name not in QUICK]


def entries(names):
    for name in names:
        case = (cases.CASES | narrow_layers.SMALL)[name]
        yield bundle.Entry(name, case.capture(), precision=getattr(case, "precision", None))


def small_model(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU()).eval()
    return bundle.Entry("model", fxkiln.capture(model, (torch.randn(4, 16),)), timed=True, **options)


def run(path, *options, env=os.environ, absent=(), at_start=""):
    """As on a machine with only the IREE runtime, NumPy and PyTorch. Returns the process and its JSON."""
    absent = ("iree.compiler", "torch_mlir", "transformers", "safetensors", *absent)
    (path.parent / "sitecustomize.py").write_text(
        f"import os, sys\nsys.modules.update(dict.fromkeys({absent}))\n{at_start}"
    )
    output = path.with_suffix(".json")
    done = subprocess.run(
        [sys.executable, path, "-o", output, "--seconds=0", "--job-limit=1500", *options],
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
    assert quick[1]["model"]["time"]["milliseconds"]["fxkiln"] > 0


@pytest.mark.slow
def test_the_other_kernels(tmp_path, vulkan, validation):
    printed, outcomes = on_lavapipe(tmp_path, vulkan, validation, entries(SLOW))
    assert {name: entry["check"] for name, entry in outcomes.items() if not entry["check"].get("ok")} == {}
    assert_valid(printed)


def sums(count):
    for n in range(count):
        yield bundle.Entry(f"sum {n}", cases.Case("elementwise", lambda x, n=n: x + n + 1, "8xf32").capture())


@pytest.fixture(scope="module")
def for_cpu(tmp_path_factory):
    path = tmp_path_factory.mktemp("cpu") / "check.pyz"
    # The first CPU target that this machine can run is the one that counts.
    bundle.build(path, "cpu", [*sums(4), small_model(cpu_targets=["cpu:aarch64", "cpu:x86-64"])])
    return path


def altered(path, folder, changes):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(folder / path.name, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, changes[name](source) if name in changes else source.read(name))
    return folder / path.name


def calling(function, *arguments):
    """Stands in for a graph's file, and makes the call when its job reads it."""

    class Call:
        def __reduce__(self):
            return function, arguments

    return lambda archive: pickle.dumps(Call())


def problems(result):
    return [entry["check"].get("problem") for entry in result["entries"]]


def test_a_wrong_module_and_a_crash_cost_one_entry_each(for_cpu, tmp_path):
    faults = {"0.vmfb": lambda z: z.read("1.vmfb"), "2.graph": calling(ctypes.string_at, 0)}
    done, result = run(
        altered(for_cpu, tmp_path, faults), "--against=eager,onnxruntime", absent=["onnxruntime"]
    )
    assert (done.returncode, result["ok"]) == (1, False)
    wrong, *others = problems(result)
    assert "8 of 8 elements differ" in wrong
    assert others == [None, "loading: the process ended by SIGSEGV", None, None]
    model = result["entries"][-1]
    assert model["time"]["milliseconds"].keys() == {"fxkiln", "eager"}
    assert "onnxruntime is not installed" in model["cores"]["absent"]["onnxruntime"]
    assert model["cores"]["by_cores"]["1"]["milliseconds"].keys() == {"fxkiln"}


def test_a_hang_costs_one_entry(for_cpu, tmp_path):
    path = altered(for_cpu, tmp_path, {"0.graph": calling(time.sleep, 10**6)})
    _, result = run(path, "--only=sum 0|model", "--phases=check", "--job-limit=30")
    assert problems(result) == ["loading: it did not end within 6 s", None]


def test_a_run_that_is_killed_has_written_its_results_and_can_be_resumed(for_cpu, tmp_path):
    kill = calling(exec, "import os; os.kill(os.getppid(), 9); os._exit(0)")
    one_core = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"  # So that checks do not overlap.
    done, killed = run(altered(for_cpu, tmp_path, {"1.graph": kill}), "--only=sum", at_start=one_core)
    assert (done.returncode, killed["ok"]) == (-9, False)
    assert problems(killed) == [None, *["not reached within the time limit"] * 3]

    broken = {"0.graph": calling(int, "an entry that is done is not read again")}
    done, resumed = run(altered(for_cpu, tmp_path, broken), "--only=sum", "--resume")
    assert (done.returncode, problems(resumed)) == (0, [None] * 4)


def test_what_the_time_limit_cuts_off_does_not_pass(for_cpu):
    done, result = run(for_cpu, "--limit=0", "--only=sum")
    assert done.returncode == 1
    assert problems(result) == ["not reached within the time limit"] * 4


def test_another_format_version_is_refused(for_cpu, tmp_path):
    later = {"index.json": lambda z: json.dumps(json.loads(z.read("index.json")) | {"version": 2})}
    done, result = run(altered(for_cpu, tmp_path, later))
    assert (done.returncode, result) == (2, None)
    assert "format version 2" in done.stderr


@pytest.mark.slow
def test_where_a_fork_does_not_work_jobs_start_afresh(for_cpu):
    done, _ = run(for_cpu, "--only=sum 0", at_start="os.register_at_fork(after_in_child=os.abort)")
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_inductor_and_onnx_runtime_are_timed_too(for_cpu):
    if not importlib.util.find_spec("onnxruntime"):
        pytest.skip("the bench extra is not installed")
    done, result = run(for_cpu, "--only=model")
    assert done.returncode == 0, done.stdout + done.stderr
    (model,) = result["entries"]
    assert model["inductor"]["milliseconds"].keys() == {"fxkiln", "eager", "inductor"}
    assert not {"failed_peers", "absent"} & {*model["inductor"], *model["cores"]}
    most = machine.core_count()
    assert [*model["cores"]["by_cores"]] == [str(n) for n in sorted({1, 2, 4, most}) if n <= most]
    for timed in model["cores"]["by_cores"].values():
        assert timed["milliseconds"].keys() == {"fxkiln", "onnxruntime"}


@pytest.fixture(scope="module")
def on_the_double(tmp_path_factory, cuda):
    """The outcomes by name, where the first entry's kernel stores out of bounds."""
    folder = tmp_path_factory.mktemp("cuda")
    (faulty,) = sums(1)
    step = bundle.Entry("step_convolution", steps.STEPS["step_convolution"], timed=True)
    dropout = cases.Case("elementwise", lambda x: torch.dropout(x, 0.25, True), "9x16xf32").capture()
    chosen = [faulty, *entries(["gather", "update"]), bundle.Entry("dropout", dropout), step, small_model()]
    bundle.build(folder / "check.pyz", cuda, chosen)

    program = faulty.source.lower(cuda).compile()._program
    program = dataclasses.replace(program, code=program.code.replace(b"st.global", b"st.shared"))
    fxkiln.Compiled(program, faulty.source.lower(cuda)._weights).save(folder / "faulty.vmfb")
    faults = {"0.vmfb": lambda _: (folder / "faulty.vmfb").read_bytes()}
    path = altered(folder / "check.pyz", tmp_path_factory.mktemp("faulty"), faults)
    as_in_conda = "vars(os).pop('memfd_create', None)"
    done, result = run(path, env=os.environ | cuda_double.environment(), at_start=as_in_conda)
    assert result, done.stderr
    return {entry["name"]: entry for entry in result["entries"]}


def test_a_sticky_cuda_error_costs_one_entry(on_the_double):
    faulty, *others = (entry["check"] for entry in on_the_double.values())
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in faulty["problem"]
    for outcome in others:
        assert outcome.get("ok"), outcome
        assert {"the first call", "host tensors", "device tensors", "a second thread"} <= {*outcome["passed"]}


@pytest.mark.parametrize("name", ["step_convolution", "model"])
def test_absent_peers_are_recorded_and_fxkiln_is_timed_without_them(on_the_double, name):
    entry = on_the_double[name]
    assert entry["time"]["milliseconds"].keys() == {"fxkiln"}
    assert entry["inductor"]["absent"].keys() == {"eager", "inductor", "inductor with CUDA graphs"}
    assert (
        entry["check"]["skipped"]["torch CUDA tensors on a busy stream"] == entry["time"]["absent"]["eager"]
    )
    assert torch.__version__ in entry["time"]["absent"]["eager"]


@pytest.mark.parametrize("device", ["cuda", pytest.param("vulkan", marks=pytest.mark.slow)])
def test_candidates_are_tuned_with_no_compiler_and_come_back_as_plans(request, tmp_path, device):
    target, entry = request.getfixturevalue(device), small_model(candidates=2)
    bundle.build(tmp_path / "check.pyz", target, [entry])
    env = os.environ | (cuda_double.environment() if device == "cuda" else {})
    done, result = run(tmp_path / "check.pyz", "--phases=tune", "--tune-seconds=600", env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "after 2 candidates" in result["entries"][0]["tune"]["tuned"]
    report = entry.source.lower(target, plans=tmp_path / "gpu-check.plans.json").report
    assert report.tuning.kernels[0].default_seconds > 0 and not report.notes
