"""Tuning, end to end. Faults are planted in the loop IR of a trial, so real kernels have them."""

import dataclasses
import json
import os

import cuda_double
import pytest
import torch

import fxkiln
from fxkiln._compiler import driver, pool, worker
from fxkiln._tuning import bench, search, supply, tuner
from fxkiln.passes.cpu.backend import CpuBackend
from fxkiln.pipelines import Options, parse_target

LONG = 600  # A budget that no load on the machine uses up. The tests bound the search by its candidates.


class Layers(torch.nn.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(96, 96, dtype=dtype) for _ in range(4))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).relu()
        return x


@pytest.fixture
def few_candidates(monkeypatch):
    """`few_candidates(n)` leaves each kernel its default and `n` others."""

    def limit(count):
        run_passes = driver.run_passes

        def run(job, *arguments):
            found = run_passes(job, *arguments)
            return (
                [dataclasses.replace(s, plans=s.plans[: count + 1]) for s in found]
                if job == "subjects"
                else found
            )

        monkeypatch.setattr(driver, "run_passes", run)
        monkeypatch.setattr(supply.Compiler, "neighbours", lambda *_: [])

    return limit


@pytest.fixture
def poor_defaults(monkeypatch):
    """Runs the passes in this process, where a product's first candidate keeps one row in registers."""
    run, candidates = pool.run, CpuBackend.candidates

    def run_here(job, *arguments, **options):
        is_here = job in ("lower", "subjects")
        return (
            getattr(worker, job)(lambda _: None, *arguments) if is_here else run(job, *arguments, **options)
        )

    def poor_first(backend, node):
        plans = list(candidates(backend, node))
        if hasattr(plans[0], "block_depth"):
            yield dataclasses.replace(
                plans[0], tile_rows=1, block_rows=1, block_depth=2, stores_from_registers=False
            )
        yield from plans

    monkeypatch.setattr(pool, "run", run_here)
    monkeypatch.setattr(CpuBackend, "candidates", poor_first)


@pytest.fixture
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FXKILN_CACHE_DIR", str(tmp_path / "cache"))


def test_a_faster_plan_is_kept_cached_saved_and_given(
    own_cache, poor_defaults, few_candidates, monkeypatch, tmp_path, assert_close
):
    few_candidates(1)
    model, x, path = Layers(), torch.randn(96, 96), tmp_path / "plans.json"
    graph = fxkiln.capture(model, (x,))
    module = fxkiln.compile(graph, tune=LONG, threads=1, save_plans=path)
    assert_close(module(x), model(x).detach())
    tuning = module.report.tuning
    assert sum(kernel.launches for kernel in tuning.kernels) == 4 > len(tuning.kernels)
    assert len(tuning.plans) == tuning.tried == len(tuning.kernels)
    assert not tuning.rejected and not tuning.discarded and tuning.describe() in module.report.notes

    monkeypatch.setattr(tuner, "Bench", None)  # Nothing is timed again.
    again, given = graph.lower(tune=LONG, threads=1), graph.lower(plans=path)
    assert again.report.tuning == tuning
    assert again.mlir == given.mlir != graph.lower().mlir
    module.save(tmp_path / "tuned.vmfb")
    assert fxkiln.load(tmp_path / "tuned.vmfb").report.tuning == tuning


def test_plans_that_make_the_whole_module_slower_are_not_kept(
    own_cache, poor_defaults, few_candidates, monkeypatch
):
    few_candidates(1)
    race = bench.Bench.race_modules
    monkeypatch.setattr(bench.Bench, "race_modules", lambda self, paths, w, _: race(self, paths[::-1], w, 0))
    graph = fxkiln.capture(Layers(), (torch.randn(96, 96),))
    lowered = graph.lower(tune=LONG, threads=1)
    assert "whole module" in lowered.report.tuning.discarded and not lowered.report.tuning.plans
    assert lowered.mlir == graph.lower().mlir


def planted(monkeypatch, faults):
    """The candidates of a kernel, in turn, compute its nest with these edits. They keep the default plan."""
    trials = supply.Compiler.trials

    def with_faults(compiler, wanted):
        def edited(subject, plan):
            if (fault := [None, *faults][subject.plans.index(plan)]) is None:
                return subject, plan
            assert fault[0] in subject.text, subject.text
            return dataclasses.replace(subject, text=subject.text.replace(*fault)), subject.plans[0]

        made = trials(compiler, [edited(*each) for each in wanted])
        return [dataclasses.replace(trial, plan=plan) for trial, (_, plan) in zip(made, wanted, strict=True)]

    monkeypatch.setattr(supply.Compiler, "trials", with_faults)


@pytest.mark.parametrize("device", ["cpu", "cuda", "vulkan"])
def test_a_wrong_candidate_is_rejected(request, device, few_candidates, monkeypatch, assert_close):
    target = "cpu" if device == "cpu" else request.getfixturevalue(device)
    for name, value in cuda_double.environment().items() if device == "cuda" else ():
        monkeypatch.setenv(name, value)
    few_candidates(3)
    # One leaves out the last term of each sum, and one the last row, which is also quicker.
    planted(monkeypatch, [("k < 72", "k < 71"), None, ("m < 24", "m < 23")])
    x, w = torch.randn(24, 72), torch.randn(72, 48)
    module = fxkiln.compile(torch.mm, (x, w), target=target, tune=LONG, cache=False)
    tuning = module.report.tuning
    assert tuning.tried == 3 and not tuning.skipped
    assert ["differ from the default" in each.reason for each in tuning.rejected] == [True, True], str(
        tuning.rejected
    )
    assert {each.plan for each in tuning.rejected}.isdisjoint(dict(tuning.plans).values())
    assert_close(module(x, w), x @ w)


def test_a_candidate_that_crashes_hangs_overruns_or_does_not_compile_costs_only_itself(tmp_path, monkeypatch):
    from fxkiln import _stages
    from fxkiln._base.trials import Subject

    target, graph = parse_target("cpu"), fxkiln.capture(torch.neg, (torch.randn(200),))
    subject: Subject = driver.run_passes(
        "subjects", _stages.import_graphs({"main": graph}), target, Options()
    )[0]
    faults = {
        "signal": ("in0[i0]", "in0[i0 * 1000000000 + i0 // 7]"),
        "did not end": ("i0 < 200", "i0 < 200, j < 1000000007, k < 1000003"),
        "past the end": ("i0 < 200", "i0 < 208"),
        "cannot be built": ("in0[i0]", "nothing[i0]"),
    }
    subject = dataclasses.replace(subject, plans=(subject.plans[0], *faults, subject.plans[1]))
    planted(monkeypatch, [*faults.values(), None])
    monkeypatch.setattr(supply.Compiler, "neighbours", lambda *_: [])
    monkeypatch.setattr(bench, "HANG_SECONDS", 3)
    monkeypatch.setattr(bench, "_HANG_FACTOR", 10)
    timer = bench.Bench("cpu", supply.requirements_of(target), 1, 0)
    searching = search.Search(timer, supply.Compiler(target, Options(), tmp_path))
    searching.time_defaults([subject], float("inf"))
    searching.run(1e12, 1e12)
    timer.close()
    found = searching.found("cpu", "", "")
    assert found.tried == 5
    assert {each.plan: each.plan in each.reason for each in found.rejected} == dict.fromkeys(faults, True)


def test_a_bare_cuda_takes_hoppers_kernels_only_from_plans(cuda, monkeypatch, few_candidates, tmp_path):
    for name, value in cuda_double.environment().items():
        monkeypatch.setenv(name, value)
    few_candidates(1)
    path, x = tmp_path / "plans.json", torch.randn(128, 128).half()
    graph = fxkiln.capture(torch.mm, (x, x.clone()))
    assert graph.lower("cuda").report.target == "cuda:sm_90"
    tuning = graph.lower("cuda", tune=LONG, save_plans=path, cache=False).report.tuning
    assert (tuning.target, tuning.defaults_from, tuning.tried) == ("cuda:sm_90a", "cuda:sm_90", 1), str(
        tuning
    )
    assert not tuning.rejected

    contents = json.loads(path.read_text())
    path.write_text(json.dumps(contents | {"kernels": []}))
    kinds = [
        [each.kind for each in lowered.report.dispatches]
        for lowered in (graph.lower("cuda", plans=path), graph.lower(cuda))
    ]
    assert kinds[0] == kinds[1]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_no_candidate_of_any_kind_of_kernel_is_rejected(
    each_target, monkeypatch, few_candidates, assert_close, dtype
):
    from test_plans import every_kind

    for name, value in cuda_double.environment().items() if each_target.startswith("cuda") else ():
        monkeypatch.setenv(name, value)
    few_candidates(2)
    monkeypatch.setattr(search, "_LEAST_SHARE", 0)
    shapes = (37, 72), (72, 40), (1, 8, 13, 14), (24, 8, 1, 1), (1, 2, 70, 24)
    inputs = tuple(torch.randn(shape).to(dtype) for shape in shapes)
    sizes = {0: torch.export.Dim("rows")}, None, None, None, {2: torch.export.Dim("tokens")}
    module = fxkiln.compile(
        every_kind, inputs, target=each_target, dynamic_shapes=sizes, tune=10 * LONG, cache=False
    )
    assert module.report.tuning.tried > 8
    assert module.report.tuning.rejected == module.report.tuning.skipped == ()
    assert "could not" not in module.report.tuning.discarded
    assert_close(module(*inputs), tuple(x.to(dtype) for x in every_kind(*(x.float() for x in inputs))))


@pytest.mark.slow
def test_a_training_step_and_torch_compile_take_the_options(
    own_cache, poor_defaults, few_candidates, tmp_path
):
    few_candidates(1)
    model, twin, x = Layers(), Layers(), torch.randn(96, 96)

    def loss(model, x):
        return model(x).square().mean()

    step = fxkiln.compile_step(model, loss, torch.optim.Adam(model.parameters()), (x,), tune=LONG, threads=1)
    assert step.report.tuning.plans and not step.report.tuning.rejected
    torch.testing.assert_close(step(x), loss(twin, x).detach())

    options = {"tune": LONG, "threads": 1, "save_plans": tmp_path / "plans.json"}
    torch.compile(twin, backend="fxkiln", options=options)(x).sum().backward()
    assert len(json.loads(options["save_plans"].read_text())["kernels"]) > 3


def test_the_commands(own_cache, poor_defaults, few_candidates, command):
    few_candidates(1)
    with open("model.py", "w") as file:
        file.write("import torch\ndef make(): return torch.nn.Linear(96, 96), (torch.ones(192, 96),)")
    tuned = command(
        *(
            "compile",
            "model.py:make",
            "-o",
            "m.vmfb",
            "--threads=1",
            f"--tune-seconds={LONG}",
            "--save-plans=p.json",
        )
    )
    assert "tuning tried 1 plans" in tuned.err
    (kernel,) = (each for each in json.load(open("p.json"))["kernels"] if each["plan"])  # noqa: SIM115
    assert (
        kernel["plan"]
        in command("compile", "model.py:make", "--plans=p.json", "--compile-to=choose-plans").out
    )
    command("check", "model.py:make", "--plans=p.json")
    assert (
        "for cpu, not cuda:sm_80"
        in command("check", "model.py:make", "--plans=p.json", "--target=cuda:sm_80", status=2).err
    )
    assert (
        "--tune" in command("compile", "model.py:make", "-o", "n.vmfb", "--save-plans=q.json", status=2).err
    )
    assert not os.path.exists("n.vmfb")
