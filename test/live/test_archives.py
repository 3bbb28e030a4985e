"""Saved programs are read whatever classes they name, and other files are told apart from them."""

import dataclasses

import pytest
import torch
from small_programs import Holding
from torch.utils import _pytree as pytree

import fxkiln


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    absent: torch.Tensor | None
    rest: torch.Tensor


@pytest.mark.parametrize("name", ["model.pt2", "model.pt"])
def test_a_program_whose_result_class_is_not_registered(command, tmp_path, name):
    model, x = Holding(lambda self, x: Scores(x.max(), None, x + 1)), torch.randn(3)
    torch.export.register_dataclass(Scores, serialized_type_name="absent_library.Scores")
    try:
        torch.export.save(torch.export.export(model, (x,)), tmp_path / "saved.pt2")
    finally:
        pytree._deregister_pytree_node(Scores)
    (tmp_path / "saved.pt2").rename(name)
    assert "PASS" in command("check", name).out
    result = fxkiln.compile(name)(x)
    assert (result.best, result.absent, result.rest.tolist()) == (x.max(), None, (x + 1).tolist())
    assert "absent_library.Scores" not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE


@pytest.mark.parametrize("name", ["weights.pt", "weights.pth", "weights.pt2"])
def test_a_checkpoint_is_not_taken_for_a_program(tmp_path, name):
    torch.save({"weight": torch.ones(2)}, tmp_path / name)
    with pytest.raises(fxkiln.ReadError, match=r"(?s)not an exported program.*torch\.export\.save"):
        fxkiln.read(tmp_path / name)
