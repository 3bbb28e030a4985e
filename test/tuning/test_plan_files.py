"""The file of plans, the keys in it, and the judgements that need no device."""

import contextlib
import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxkiln
from fxkiln import _stages
from fxkiln._base.tuning import TunedKernel, Tuning, read_plans
from fxkiln._compiler import driver, pool
from fxkiln._runtime.vulkan import matrices
from fxkiln._tuning import module_trials, operands, statistics, tuner
from fxkiln.pipelines import Options, parse_target

TARGET = "cpu:x86-64-v3"
VERSION_1 = """{"format": "fxkiln plans", "version": 1, "target": "cpu:x86-64-v3",
"defaults_from": "", "device": "a CPU",
"kernels": [{"key": "0123456789abcdef01234567", "kind": "elementwise", "plan": "CpuMapPlan(width=8)",
"launches": 2, "default_seconds": 2e-06, "seconds": 1e-06}]}"""


def subjects_of(graph):
    return driver.run_passes(
        "subjects", _stages.import_graphs({"main": graph}), parse_target(TARGET), Options()
    )


@pytest.fixture(scope="module")
def graph():
    return fxkiln.capture(torch.sin, (torch.randn(4096),))


@pytest.fixture(scope="module")
def text(graph):
    return VERSION_1.replace("0123456789abcdef01234567", subjects_of(graph)[0].key)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_is_followed(graph, text, tmp_path, encoding):
    (tmp_path / "p.json").write_text(text, encoding, newline="\r\n")
    lowered = graph.lower(TARGET, plans=tmp_path / "p.json")
    assert lowered.mlir != graph.lower(TARGET).mlir and not lowered.report.notes


def test_plans_for_other_kernels_are_noted(graph, tmp_path):
    (tmp_path / "p.json").write_text(VERSION_1)
    assert "0 of the 1 tuned plans" in graph.lower(TARGET, plans=tmp_path / "p.json").report.notes[0]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}]}", "}", "damaged"),
        ("fxkiln plans", "other", "not a file of plans"),
        ('"version": 1', '"version": 2', "format version 2"),
        ('"version": 1', '"version": true', "'version' cannot be true"),
        ('"kind"', '"plan": null, "kind"', "given twice"),
        ('"key": "', '"key": "x', "not the key"),
        ("x86-64-v3", "x86-64-v4", "for cpu:x86-64-v4, not cpu:x86-64-v3"),
        ('"defaults_from": ""', '"defaults_from": "cuda:sm_80"', "damaged"),
        ("width=8", "width=7", "width must be"),
        ("width=8", "width=8, depth=1", "no field depth"),
        ("CpuMapPlan(width=8)", "CpuRowsPlan(width=8)", "takes a CpuMapPlan"),
        ("CpuMapPlan(width=8)", "__import__('os').abort()", "expected one of"),
        ("width=8", "width=exit(8)", "expected an integer"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(graph, text, tmp_path, old, new, message):
    (tmp_path / "p.json").write_text(text.replace(old, new))
    with pytest.raises(fxkiln.UsageError, match=message):
        graph.lower(TARGET, plans=tmp_path / "p.json")


@settings(max_examples=150)
@given(st.integers(0, len(VERSION_1)), st.integers(0, 30), st.binary(max_size=4))
def test_any_damage_gives_plans_or_an_error(tmp_path_factory, start, length, inserted):
    path, data = tmp_path_factory.getbasetemp() / "damaged.json", VERSION_1.encode()
    path.write_bytes(data[:start] + inserted + data[start + length :])
    with contextlib.suppress(fxkiln.UsageError):
        assert all(isinstance(plan, str) and len(key) == 24 for key, plan in read_plans(path).plans)


def test_saving_adds_to_a_file_and_destroys_nothing_else(tmp_path):
    path, (a, b) = tmp_path / "p.json", ("a" * 24, "b" * 24)
    Tuning("cpu", "", (TunedKernel(a, "rows", "A()"), TunedKernel(b, "rows", "B()"))).save(path)
    Tuning("cpu", "", (TunedKernel(b, "rows", None),)).save(path)
    assert read_plans(path).plans == ((a, "A()"),)
    with pytest.raises(fxkiln.UsageError, match="holds plans for cpu"):
        Tuning("cuda:sm_80", "").save(path)
    path.write_text("{}")
    with pytest.raises(fxkiln.UsageError, match="not a file of plans"):
        Tuning("cpu", "").save(path)
    assert json.loads(path.read_text()) == {}


@pytest.mark.parametrize(
    "options",
    [
        {"tune": "yes"},
        {"tune": -1},
        {"tune": float("nan")},
        {"plans": 3},
        {"plans": "absent.json"},
        {"threads": 2},
    ],
    ids=str,
)
def test_a_bad_option_is_named(graph, options):
    with pytest.raises(fxkiln.UsageError, match=next(iter(options))):
        graph.lower(**options)


def test_tuning_needs_the_device(graph):
    with pytest.raises(fxkiln.DeviceError, match="cuda"):
        graph.lower("cuda:sm_80", tune=True)


def test_a_device_without_cooperative_matrices_is_tuned_without_them(vulkan, monkeypatch):
    monkeypatch.setattr(matrices, "features", lambda facts: set())
    monkeypatch.setattr(tuner, "tune", lambda job, *_, **__: Tuning(job.target.name, ""))
    graph = fxkiln.capture(torch.mm, (torch.ones(64, 64).half(), torch.ones(64, 64).half()))
    assert graph.lower("vulkan", tune=True).report.tuning.target == f"{vulkan}-plain"
    with pytest.raises(fxkiln.DeviceError, match=f"tune for {vulkan}-plain"):
        graph.lower(vulkan, tune=True)


def test_keys_depend_on_no_name_and_on_nothing_that_the_compiler_did_before():
    def keys(function, name):
        sizes = {0: torch.export.Dim(name)}, None
        arguments = torch.zeros(9, dtype=torch.int64), torch.randn(50, 64)
        return [each.key for each in subjects_of(fxkiln.capture(function, arguments, dynamic_shapes=sizes))]

    first = keys(lambda ids, table: table[ids].softmax(1), "n")
    assert first != keys(lambda ids, table: table[ids].softmax(0), "n")
    assert first == keys(lambda rows, weights: weights[rows].softmax(1), "m")
    pool.stop_workers()
    assert first == keys(lambda ids, table: table[ids].softmax(1), "n")


def noisy(seed, seconds):
    pick = random.Random(seed)
    return lambda: seconds * pick.lognormvariate(0, 0.03) * pick.choice([1] * 9 + [3])


def test_noise_is_seldom_taken_for_a_gain_and_a_clear_gain_seldom_missed():
    def wins(seconds):
        found = (statistics.ratios(noisy(n, 1), noisy(-n, seconds), 40, 0) for n in range(1, 301))
        return sum(statistics.is_surely_below(each, 1) for each in found)

    assert wins(1) <= 6 and wins(0.9) >= 290


def test_a_gain_in_one_entry_point_does_not_excuse_a_loss_in_another():
    faster, slower = (lambda: 1.0, lambda: 0.5), (lambda: 1.0, lambda: 1.1)
    assert module_trials._verdict([faster], 0) == (pytest.approx(2), "")
    assert "slower" in module_trials._verdict([faster, slower], 0)[1]


def test_results_that_are_all_nan_tell_nothing():
    before, after = (np.full(2000, value, np.float32).view(np.uint8) for value in (1, np.nan))
    assert not operands.is_telling(before, after, "f32") and operands.is_telling(after, before, "f32")
