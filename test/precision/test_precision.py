"""What `precision` promises a user: its report, its files, and what becomes of awkward values."""

import math

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from narrow_cases import Narrowing, linear_reference
from torch import nn

import fxkiln
from fxkiln._runtime import archive, quantiser


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.first, self.kept = nn.Embedding(96, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.head, self.score = nn.Linear(64, 96, bias=False), nn.Linear(96, 2)
        self.head.weight = self.table.weight

    def forward(self, ids):
        logits = self.head(self.kept(self.first(self.table(ids))))
        return logits, self.score(logits)


IDS = torch.tensor([3, 95, 0])


@pytest.fixture(scope="module")
def tied():
    torch.manual_seed(0)
    model = Tied().requires_grad_(False)
    return model, fxkiln.capture(model, (IDS,)).lower(precision="int4", keep_f32="linear_1").compile()


def test_the_report_lists_what_was_narrowed_and_why_not(tied):
    report = tied[1].report
    assert {each.node: each.precision for each in report.narrowed} == {
        "embedding": "int8",
        "linear": "int4",
        "linear_2": "int8",
    }
    assert {each.node: each.reason[:17] for each in report.not_narrowed} == {
        "linear_1": "keep_f32 names it",
        "linear_3": "it gains nothing ",
    }


def test_the_file_holds_one_narrow_copy_and_says_version_2(tied, tmp_path, assert_close):
    model, compiled = tied
    compiled.save(path := tmp_path / "m.vmfb")
    sizes = {name: each.length for name, each in archive.contents_at(path.with_suffix(".irpa")).items()}
    assert sorted(size for name, size in sizes.items() if ":" in name) == [256, 384, 2048, 6144]
    assert sorted(name for name in sizes if name.endswith(".weight")) == ["kept.weight", "score.weight"]
    at_load = {op.node for each in compiled.report.dispatches if each.at_load for op in each.ops}
    assert at_load == {"linear_1", "linear_3"}
    assert path.read_bytes()[-12] == 2
    module = fxkiln.load(path)
    assert_close(module(IDS), model(IDS), 0.15)
    module.save(again := tmp_path / "again.vmfb")
    assert_close(fxkiln.load(again)(IDS), module(IDS), 0)


def test_another_f32_checkpoint_is_narrowed_at_load_without_torch(tied, tmp_path, run_python, assert_close):
    other, path = Tied().requires_grad_(False), tmp_path / "m.vmfb"
    tied[1].save(path)
    safetensors.torch.save_model(other, checkpoint := str(tmp_path / "other.safetensors"))
    code = """
        import sys, numpy, fxkiln
        module = fxkiln.load(sys.argv[1], weights=sys.argv[2])
        numpy.save(sys.argv[3], module(numpy.array([3, 95, 0]))[0])
        assert "torch" not in sys.modules
    """
    run_python(code, path, checkpoint, tmp_path / "y.npy")
    want = tied[1].load(weights=other.state_dict())(IDS)[0]
    assert_close(want, other(IDS)[0], 0.15)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), want)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"first.weight": None}, "the given weights lack first.weight$"),
        ({"first.weight": torch.ones(64, 32)}, r"first.weight: expected f32\[64, 64\]"),
        ({"head.weight": torch.ones(96, 64)}, "the module ties"),
    ],
)
def test_a_wrong_checkpoint_is_refused_by_its_own_names(tied, changes, message):
    state = {name: value for name, value in (tied[0].state_dict() | changes).items() if value is not None}
    with pytest.raises(fxkiln.LoadError, match=message):
        tied[1].load(weights=state)


def test_the_command_line(command, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\ndef f(): return torch.nn.Linear(32, 16), (torch.randn(2, 32),)"
    )
    facts = command("inspect", "m.py:f", "--precision", "int8", "--json").json
    assert [each["precision"] for each in facts["report"]["narrowed"]] == ["int8"]
    assert "keep_f32 names it" in command("inspect", "m.py:f", "--precision=int8", "--keep-f32=linear").out
    assert "invalid choice" in command("inspect", "m.py:f", "--precision", "int3", status=2).err


def test_training_and_unknown_precisions_are_refused():
    model, x = nn.Linear(32, 16), torch.randn(2, 32)
    with pytest.raises(fxkiln.UsageError, match="precision must be one of bf16, int8, int4"):
        fxkiln.compile(model, (x,), precision="fp8")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(fxkiln.UsageError, match="precision is for inference"):
        fxkiln.compile_step(model, lambda m, x: m(x).sum(), optimizer, (x,), precision="bf16")


@pytest.mark.slow
def test_torch_compile_freezes_and_narrows_but_does_not_train():
    model, x = nn.Linear(32, 16, bias=False), torch.randn(2, 32)
    compiled = torch.compile(model, backend="fxkiln", options={"precision": "int8"})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), linear_reference(x, model.weight, Narrowing("int8")).float())
    with pytest.raises(fxkiln.UsageError, match="precision is for inference"):
        compiled(x)


def awkward(precision, target):
    torch.manual_seed(0)
    layer, x = nn.Linear(96, 16, bias=False).requires_grad_(False), torch.randn(9, 96)
    x[0, 5], x[1, 40], x[2, 95], x[3], x[4, 7] = math.nan, math.inf, -math.inf, 0, 1e6
    x[5], x[6], x[7] = x[5] * 1e-25, x[6] * 1e30, 1e-44
    w = layer.weight
    w[0, 3], w[1, 70], w[2], w[3, 9], w[4], w[5] = math.nan, -math.inf, 0, 1e3, w[4] * 1e-9, w[5] * 1e6
    got = fxkiln.compile(layer, (x,), precision=precision, target=target)(x)

    # Whatever eager makes NaN or infinite is NaN, and nothing else is.
    assert torch.equal(got.isnan(), ~layer(x).isfinite())
    x, w, got = x[3:], w[2:], got[3:, 2:]
    assert not got[0].any() and not got[:, 0].any()
    # A value is off by half a step of its group at most, or by 9/16 of a step of an 8-bit weight's row.
    x_step = x.view(-1, 3, 32).abs().amax(-1).repeat_interleave(32, 1).clamp(min=2.0**-100).double() / 127
    narrowing = Narrowing(precision, target)
    x_step *= 1 + (narrowing.leaves_headroom or narrowing.has_binary_scales)
    largest = w.view(-1, 3, 32).abs().amax(-1).repeat_interleave(32, 1).double()
    w_error = largest.amax(1, keepdim=True).expand_as(w) / 225 if precision == "int8" else largest / 4
    x, w = x.double(), w.double()
    bound = x_step / 2 @ (w.abs() + w_error).t() + x.abs() @ w_error.t()
    assert ((got - x @ w.t()).abs() <= bound * 1.001).all()


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_nan_infinity_zeros_and_outliers(precision):
    awkward(precision, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_nan_infinity_zeros_and_outliers_on_a_gpu(each_gpu, precision):
    awkward(precision, each_gpu)


def test_a_pointwise_convolution_of_few_channels_on_many_pixels_stays_bf16():
    layers = nn.Conv2d(32, 96, 1), nn.Conv2d(96, 96, 1), nn.Conv2d(96, 24, 1), nn.Conv2d(24, 24, 1, 4)
    model, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(1, 32, 24, 24)
    module = fxkiln.compile(model, (x,), precision="int8")
    assert [each.precision for each in module.report.narrowed] == ["bf16", "int8", "bf16", "int8"]
    assert [bool(each.reason) for each in module.report.narrowed] == [True, False, True, False]
    assert (module(x) - model(x)).norm() < 0.02 * model(x).norm()


def test_bf16_keeps_nan_and_infinity_in_their_places(matches_eager):
    layer, x = nn.Conv2d(3, 16, 3, 2), torch.randn(1, 3, 9, 9)
    x[0, 2, 3, 3], x[0, 0, 8, 0], layer.weight.data[5, 1, 0, 0] = math.inf, math.nan, -math.inf
    matches_eager(layer, x, precision="bf16", tol=2e-2)


@given(st.integers(0, 2**32 - 1), st.integers(-25, 25))
def test_the_search_beats_the_largest_value_as_a_scale(seed, exponent):
    groups = (np.random.default_rng(seed).standard_t(5, (200, 32)) * 10.0**exponent).astype(np.float32)
    whole, scales = quantiser.to_4_bits(groups)
    assert whole.min() >= -8 and whole.max() <= 7
    plain = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1).astype("f8") / -8
    searched, simple = whole * scales.astype("f8")[:, None], (groups / plain).round().clip(-8, 7) * plain
    assert ((searched - groups) ** 2).sum() < 0.98 * ((simple - groups) ** 2).sum()


@given(st.integers(0, 2**32 - 1), st.integers(-25, 25), st.integers(200, 900))
def test_the_errors_of_an_8_bit_row_nearly_cancel(seed, exponent, depth):
    rows = (np.random.default_rng(seed).standard_t(9, (60, depth)) * 10.0**exponent).astype(np.float32)
    rows[:, 5], rows[0] = 0, 0
    whole, scales = quantiser.to_8_bits(rows)
    assert not whole[:, 5].any() and not whole[0].any() and (abs(whole[1:]).max(1) == 127).all()
    steps = rows[1:] / scales[1:, None].astype("f8")
    errors, nearest = whole[1:] - steps, steps.round() - steps
    assert abs(errors).max() <= 9 / 16 + 1e-4 and errors.std() < 1.02 * nearest.std()
    assert errors.sum(1).std() < 0.65 * math.sqrt(depth / 12)
    padded, _ = quantiser.to_8_bits(np.pad(rows[:, ::-1], ((0, 0), (0, 31))))
    assert np.array_equal(padded[:, :depth], whole[:, ::-1])


OUTLIER = """
import torch
def f():
    torch.manual_seed(0)
    first, second = torch.nn.Conv1d(32, 32, 1), torch.nn.Linear(32, 32)
    second.weight.data[:, 0], first.weight.data[0], first.bias.data[0] = 9, 0, 0
    layers = first, torch.nn.Flatten(0), torch.nn.Unflatten(0, (1, 32)), second
    return torch.nn.Sequential(*layers), (torch.randn(1, 32, 1),)
"""


def test_check_reports_the_loss_and_the_layer_behind_it(command, tmp_path):
    (tmp_path / "m.py").write_text(OUTLIER)
    facts = command("check", "m.py:f", "--precision=int8", "--json", status=1).json
    worst, other = facts["layers"]
    assert (worst["node"], other["node"], facts["fault"]) == ("linear", "conv1d", None)
    assert worst["loss"] == pytest.approx(facts["loss"], rel=0.1)
    printed = command("check", "m.py:f", "--precision=int8", "--keep-f32=linear").out
    assert f"loss at int8: {other['loss']:.2g} " in printed and "--keep-f32 conv1d" in printed
