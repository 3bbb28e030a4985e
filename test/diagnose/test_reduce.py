"""`reduce` on failures other than a mismatch, and the dumps that it writes."""

import os
import runpy
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fxkiln
from fxkiln._base import progress
from fxkiln._diagnose.reduction import failures, search
from fxkiln._graph import stepping
from fxkiln._sources.dumps.writing import dump as dumps
from fxkiln._sources.dumps.writing.case import Case


def chain(x):
    for _ in range(3):
        x = (x + 1).sin()
    x = x.abs().cos()
    for _ in range(3):
        x = (x * 2).sin()
    return x


@pytest.mark.parametrize(("kind", "message"), [("exception", "cos of abs"), ("crash", "signal 11")])
def test_a_compiler_failure_is_kept_and_not_swapped_for_another(command, dump, sabotage, kind, message):
    dump(chain, torch.ones(4))
    sabotage(kind)
    reduced = command("reduce graph.txt -o small.txt --json").json
    assert reduced["operations"] == ["abs_1", "cos"]
    assert os.listdir("tmp") == []

    error = command(reduced["command"], status=3).err
    assert message in error
    assert "pass: simplify-layout" in error
    again = subprocess.run(error.partition("reproduce: ")[2], shell=True, capture_output=True, text=True)
    assert again.returncode in (-signal.SIGSEGV, 128 + signal.SIGSEGV) or message in again.stderr


def test_a_failure_of_iree_is_reduced(command, dump):
    dump(lambda x: x.exp().sum(), torch.ones(4))
    broken_linker = "--iree-llvmcpu-embedded-linker-path=/bin/false"
    reduced = command(f"reduce graph.txt -o small.txt --json {broken_linker}").json
    assert len(reduced["operations"]) == 1
    assert "stage: generate code" in command(reduced["command"], status=3).err


def test_a_refusal_in_a_pass_has_a_reproducer(command, dump):
    dump(torch.exp, torch.ones(4, dtype=torch.float64))
    error = command("compile graph.txt -o m.vmfb --target vulkan:valhall4", status=3).err
    again = subprocess.run(error.partition("reproduce: ")[2], shell=True, capture_output=True, text=True)
    assert again.returncode == 3
    assert "no f64" in again.stderr


def test_an_unsupported_operation_has_a_reproducer_and_is_reduced(command, dump):
    dump(lambda x: torch.ops.aten._standard_gamma(x.exp()).sum() + x, torch.ones(4))
    error = command("compile graph.txt -o m.vmfb", status=3).err
    again = command(error.partition("-m fxkiln.tools.cli ")[2], status=3)
    assert "cannot lower aten._standard_gamma" in again.err
    assert command("reduce graph.txt -o small.txt --json").json["operations"] == ["_standard_gamma"]


def test_a_failure_of_the_importer_has_a_reproducer(command, monkeypatch):
    from fxkiln._compiler.importer import _PrimitiveImporter

    graph = fxkiln.capture(torch.nn.BatchNorm1d(3), (torch.ones(2, 3),))
    with monkeypatch.context() as patch:
        patch.setattr(_PrimitiveImporter, "_import_call", lambda *_: 1 / 0)
        with pytest.raises(fxkiln.CompileError, match=r"ZeroDivisionError.*\n  stage: import") as caught:
            graph.lower()
        line = caught.value.command.partition("fxkiln.tools.cli ")[2]
        assert "ZeroDivisionError" in command(line, status=3).err
    assert "torch.aten." in command(line).out


def test_the_users_own_test_decides(command, dump):
    dump(chain, torch.ones(4, dtype=torch.bfloat16))
    test = "test -s {inputs} && grep -q aten.abs {} && grep -q aten.mul {} && exit 7; exit 1"
    reduced = command(f"reduce graph.txt -o small.txt --json --test '{test}'").json
    assert [name[:3] for name in reduced["operations"]] == ["abs", "mul"]
    assert subprocess.run(reduced["command"], shell=True).returncode == 7
    assert "PASS" in command("check small.txt --input=@small.npz --nonfinite").out
    runpy.run_path("small.txt", run_name="__main__")
    assert command("reduce graph.txt -o s.txt --json --test 'grep -q aten.cos'").json["operations"] == ["cos"]


def test_stopped_early_it_leaves_the_best_so_far(command, dump):
    dump(chain, torch.ones(4))
    tries = []

    def interrupt(stage, detail):
        tries.extend([detail] * (stage == "reduce"))
        if len(tries) == 4:
            raise KeyboardInterrupt

    with progress.listening(interrupt):
        stopped = command("reduce graph.txt -o small.txt --test 'grep -q aten.abs'", status=130)
    count = Path("small.txt").read_text().count("torch.ops")
    assert 1 < count < 14
    assert f"the best so far: {count} operations" in stopped.err
    command("check small.txt --input=@small.npz --nonfinite")
    limited = command("reduce graph.txt -o small.txt --test 'grep -q aten.abs' --max-tries 3 --json").json
    assert (limited["finished"], len(limited["operations"])) == (False, count)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o small.txt", "nothing to reduce"),
        ("-o small.txt --nonfinite", "nothing to reduce"),
        ("-o small.txt --test true", "nothing to reduce"),
        ("-o small.txt --test no-such-program", "cannot run the test command"),
        ("-o graph.txt", "would destroy an input"),
        ("-o inputs.txt --input=@inputs.npz", "would destroy an input"),
        ("-o absent/small.txt", "no directory"),
    ],
)
def test_refusals_write_nothing(command, dump, options, message):
    text = dump(torch.relu, torch.ones(4))
    assert message in command(f"reduce graph.txt {options}", status=2).err
    assert (sorted(os.listdir()), Path("graph.txt").read_text()) == (["graph.txt", "inputs.npz", "tmp"], text)


class Assorted(torch.nn.Module):
    """Weights, state, writes through views, several results, a literal, and awkward arguments."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(6, 6), torch.nn.LayerNorm(6)
        self.register_buffer("total", torch.zeros(6))

    def forward(self, input, ids):
        left, right = self.norm(self.linear(input)).chunk(2, -1)
        both = torch.cat([right, left * torch.tensor([0.1, 2.0, 3.0])], -1)
        both[..., ::2] += 1
        values, indices = both.clamp(max=torch.inf).topk(2)
        self.total += (both @ self.linear.weight.t()).sum(0)
        input.mul_(2)
        return F.gelu(values, approximate="tanh"), indices + ids, input[ids].to(torch.bfloat16)


@pytest.fixture(scope="module")
def cases():
    torch.manual_seed(0)
    args = torch.randn(4, 6), torch.tensor([3, 0])
    graph = fxkiln.capture(Assorted(), args)
    values = stepping.placeholder_values(graph, args, {})
    return graph.reference(args), list(search.forms(graph, values))


def test_both_forms_of_a_graph_compute_what_it_does(cases, assert_close):
    want, forms = cases
    assert len(forms) == 2
    for case in forms:
        graph, values = failures.reread(case)
        got = graph.reference(values[:2])
        assert_close(
            [o.to(torch.bfloat16) for o in got.outputs], [o.to(torch.bfloat16) for o in want.outputs]
        )
        assert_close([got.inputs, *got.weights.values()], [want.inputs, *want.weights.values()])


@settings(max_examples=20)
@given(st.booleans(), st.randoms(use_true_random=False))
def test_any_cut_means_the_same_to_fxkiln_and_to_python(cases, tmp_path_factory, assert_close, form, random):
    whole: Case = cases[1][form]
    case = whole.keeping([node for node in whole.operations if random.random() < 0.6])
    files = dumps.Files(tmp_path_factory.mktemp("cut") / "cut.txt")
    dumps.save(case, files)

    model = runpy.run_path(str(files.dump))["Repro"]()
    weights = safetensors.torch.load_file(files.weights) if files.weights.exists() else {}
    graph = fxkiln.read(files.dump, weights=weights or None)
    inputs = list(stepping.map_tensors(torch.clone, dumps.input_values(case)).values())
    assert list(np.load(files.inputs)) == [spec.name for spec in graph.signature.inputs]
    got = graph.evaluate(inputs).outputs
    model.load_state_dict(weights)
    assert_close(got, list(model(*inputs)))
