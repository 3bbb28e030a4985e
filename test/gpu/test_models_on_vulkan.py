"""Whole programs on lavapipe: small architectures, and the reference cases and dumps if they are there."""

import importlib.util
from pathlib import Path

import pytest
import torch
from torch.export import Dim

import fxkiln
from fxkiln.tools import cli


def imported(path):
    spec = importlib.util.spec_from_file_location(f"for_vulkan_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "bloom", "llama", "swin", "mobilenet_v2"])
def test_an_architecture(name, vulkan, assert_close, monkeypatch):
    folder = Path(__file__).parents[1] / "models"
    monkeypatch.syspath_prepend(folder)
    small = imported(folder / "test_architectures.py")
    model = small.build(name)
    if model.main_input_name == "input_ids":
        calls = [small.padded_text(model.config, *size) for size in ((2, 9), (1, 1), (3, 20))]
        shapes = [{0: Dim("batch"), 1: Dim("length", max=512)}] * 2
    else:
        calls, shapes = [{"pixel_values": torch.randn(2, 3, 32, 32)} for _ in range(3)], None
    module = fxkiln.compile(model, (), calls[0], dynamic_shapes=shapes, target=vulkan)
    for call, got in [(call, module(**call)) for call in calls]:
        assert_close(small.tensors(got), small.tensors(model(**call)), tol=1e-3)


@pytest.mark.slow
def test_the_reference_cases(shared, vulkan, matches_eager):
    # Two run an optimiser inside forward, which is refused, and one cannot be compared with eager.
    left_out = ("case_backward", "case_dropout_seed")
    cases = vars(imported(shared / "cases.py"))
    names = [name for name in cases if name.startswith("case_") and not name.startswith(left_out)]
    assert names
    for name in names:
        print(name)
        model, arguments, shapes = cases[name]()
        also = [cases[name]()[1] for _ in range(2)]
        matches_eager(model, *arguments, also=also, dynamic_shapes=shapes, target=vulkan)


@pytest.mark.parametrize(
    "name",
    [
        "ffn_dynamo",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("dit_backward_repro", "bert_training")),
    ],
)
def test_a_reference_dump(name, shared, vulkan):
    assert cli.main(["check", str(shared / "dumps" / f"{name}.txt"), "--target", vulkan]) == 0
