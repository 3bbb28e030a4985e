"""Random graphs survive every printer, followed by every kind of damage."""

from functools import cache

import pytest
import torch
from dump_damage import DAMAGES, wrapped
from dump_printers import PRINTERS, RandomModel, random_arguments

from fxkiln._sources.dumps import read_text
from fxkiln._sources.dumps.dialect import syntax


@pytest.fixture(autouse=True)
def parse_each_module_once(monkeypatch):
    """Starting MLIR's parser is the main cost, and most damaged texts unwrap to the same module."""
    monkeypatch.setattr(syntax, "run_parser", cache(syntax.run_parser))


def check_round_trip(printer, damages, seed, assert_close):
    model, args = RandomModel(seed), random_arguments(seed)
    printed = PRINTERS[printer](model, args)
    fresh = random_arguments(seed + 1)
    for damage in damages:
        graph = read_text(DAMAGES[damage](printed.text), shapes=printed.shapes, name=damage)
        inputs = [fresh[position] for position in printed.order]
        assert_close(graph.evaluate(inputs).outputs, model(*fresh), name=f"{damage}: result")


@pytest.mark.parametrize("printer", PRINTERS)
def test_every_damage_to_every_printer(printer, assert_close):
    check_round_trip(printer, DAMAGES, list(PRINTERS).index(printer), assert_close)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 120))
@pytest.mark.parametrize("printer", PRINTERS)
def test_more_graphs(printer, seed, assert_close):
    check_round_trip(printer, list(DAMAGES)[seed % 10 :: 10], seed, assert_close)


def test_wrapped_lines_of_which_most_ended_in_a_space(assert_close):
    comments = [f"    # {'a' * 73} b]", f"    # {'a' * 73} b]", f"    # {'a' * 73}ab]"]
    steps = [f'{comment}\n    y{n + 1}: "f32[2]" = y{n} * 2' for n, comment in enumerate(comments)]
    text = "\n".join(['def forward(self, y0: "f32[2]"):', *steps, "    return (y3,)"])
    x = torch.randn(2)
    assert_close(read_text(wrapped(text, 80)).evaluate([x]).outputs, (8 * x,))
