"""`fxkiln bench`. These check what is measured and reported, never how long it takes."""

import importlib.util
import sys

import pytest

from fxkiln._diagnose.bench import timing
from fxkiln._diagnose.bench.peers import Peers
from fxkiln._diagnose.bench.timing import Contestant
from fxkiln._runtime.function import Function


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)


def timed(report):
    return {(peer["name"], peer["setting"]): peer["problem"] or "timed" for peer in report["peers"]}


def test_contestants_take_turns_and_are_reset_before_each_call():
    log = []
    contestants = {n: Contestant(lambda n=n: log.append(n), lambda n=n: log.append(n.upper())) for n in "ab"}
    timings = timing.interleave(contestants, seconds=0)
    assert "".join(log) == "AaBb" * 3
    assert [each.calls for each in timings.values()] == [3, 3]


def test_the_report_of_a_half_precision_model(command, factories):
    report = command("bench", f"{factories}:half", "--against=eager", "--seconds=0", "--json").json
    assert timed(report) == {("eager", "in f32"): "timed", ("eager", ""): "timed"}
    best = min(peer["timing"]["median_seconds"] for peer in report["peers"])
    assert report["speedup"] == best / report["fxkiln"]["timing"]["median_seconds"]
    assert report["flops"] >= 2 * 3 * 16 * 4
    for measured in ("fma_peak_flops", "share_of_peak", "compile_peak_bytes", "run_peak_bytes"):
        assert report[measured] > 0


def test_a_wrong_or_broken_peer_is_reported_and_not_counted(command, factories, monkeypatch):
    def forgets_to_update(self, **options):
        w, x = self.subject.fresh_inputs()
        return Contestant(lambda: [*self.subject(w.clone(), x), w])

    monkeypatch.setattr(Peers, "_inductor", forgets_to_update)
    monkeypatch.setitem(sys.modules, "openvino", None)
    printed = command("bench", f"{factories}:step", "--against=inductor,openvino,eager", "--seconds=0").out
    assert "does not match eager: update of w" in printed
    assert "openvino is not installed" in printed
    assert "times the best peer, eager" in printed


@pytest.mark.parametrize("is_wrong", [False, True])
def test_only_a_wrong_inductor_runs_again_without_its_patterns(command, factories, monkeypatch, is_wrong):
    def inductor(self, pattern_matcher=True):
        error = is_wrong and pattern_matcher
        return self._in_torch(lambda *inputs: [out + error for out in self.subject(*inputs)])

    monkeypatch.setattr(Peers, "_inductor", inductor)
    report = command("bench", f"{factories}:classifier", "--against=inductor", "--seconds=0", "--json").json
    counted = {setting: outcome == "timed" for (_, setting), outcome in timed(report).items()}
    assert counted == ({"": False, "no patterns": True} if is_wrong else {"": True})


def test_a_wrong_module_is_not_timed(command, factories, monkeypatch):
    call = Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda self, *args: call(self, *args) + 1)
    report = command("bench", f"{factories}:classifier", "--json", status=1).json
    assert (report["ok"], report["fxkiln"]["timing"], report["peers"]) == (False, None, [])


def test_an_unknown_peer_is_refused(command, factories):
    assert "unknown peer 'tvm'" in command("bench", f"{factories}:step", "--against=tvm", status=2).err


@pytest.mark.parametrize(
    ("factory", "peers"),
    [
        ("step", "onnxruntime,openvino,iree"),
        ("beyond_onnx", "onnxruntime,openvino"),
        pytest.param("classifier", "inductor,iree", marks=pytest.mark.slow),
    ],
)
def test_the_other_peers_match_eager(command, factories, factory, peers):
    if not all(map(importlib.util.find_spec, ("onnxruntime", "openvino", "onnxscript"))):
        pytest.skip("the bench extra is not installed")
    report = command("bench", f"{factories}:{factory}", f"--against={peers}", "--seconds=0", "--json").json
    assert set(timed(report).values()) == {"timed"}
    assert {name for name, _ in timed(report)} == set(peers.split(","))
    assert sys.modules.get("openvino_telemetry") is None


@pytest.mark.parametrize(
    ("precision", "peers"),
    [
        ("bf16", "eager"),
        *(pytest.param(p, "onnxruntime,openvino", marks=pytest.mark.slow) for p in ("int8", "int4")),
        pytest.param("bf16", "inductor,openvino", marks=pytest.mark.slow),
    ],
)
def test_peers_run_at_the_same_precision(command, tmp_path, precision, peers):
    if precision != "bf16" and not importlib.util.find_spec("nncf"):
        pytest.skip("nncf is not installed")
    layers = "torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 32)"
    (tmp_path / "m.py").write_text(
        f"import torch\ndef f(): return torch.nn.Sequential({layers}), (torch.randn(1, 8, 64),)"
    )
    flags = f"--precision={precision}", f"--against={peers},iree", "--seconds=0", "--json"
    report = command("bench", "m.py:f", *flags).json
    *ran, absent = report["peers"]
    assert f"no {precision} of its own" in absent["problem"]
    assert [each["problem"] for each in ran] == [""] * len(ran)
    assert all(0 < each["loss"] < 0.3 for each in (report["fxkiln"], *ran))
