"""Made-up inputs and weights must be ones that eager can run."""

import numpy as np
import torch
from torch import nn

import fxkiln
from fxkiln._graph.ranges import samples
from fxkiln._runtime.sampling import RandomWeights, random_inputs


def test_indices_stay_in_range_through_arithmetic_and_use_the_range():
    def look_up(table, ids, shifted, start, labels, rows):
        picked = (
            table[rows.long()] + nn.functional.embedding(ids, table) + table.index_select(0, shifted + 45)
        )
        return picked + table[start + torch.arange(200) // 8], nn.functional.cross_entropy(picked, labels)

    ids = torch.zeros(200, dtype=torch.int64)
    graph = fxkiln.capture(look_up, (torch.zeros(50, 7), ids, ids + 0, torch.tensor(0), ids + 0, ids.int()))
    for seed in range(5):
        inputs = random_inputs(graph.signature, samples(graph), seed=seed)
        assert all(output.isfinite().all() for output in graph.reference(inputs).outputs)
    assert inputs[1].max() > 40
    assert (inputs[2].max(), inputs[4].max()) == (4, 6)


def test_a_deep_model_neither_overflows_nor_vanishes():
    layers = [layer for _ in range(12) for layer in (nn.Conv1d(96, 96, 3, padding=1), nn.BatchNorm1d(96))]
    graph = fxkiln.capture(nn.Sequential(*layers, nn.Linear(8, 8)).eval(), (torch.zeros(2, 96, 8),))
    hints = samples(graph)
    weights = RandomWeights(graph.signature, hints, [weight.name for weight in graph.signature.weights])
    (output,) = graph.reference(random_inputs(graph.signature, hints), weights).outputs
    assert 0.05 < output.std() < 20
    np.testing.assert_array_equal(weights["0.weight"], weights["0.weight"])


def test_made_up_inputs_fit_the_given_ones():
    rows = torch.export.Dim("rows")
    graph = fxkiln.capture(
        lambda x, y: x + y, (torch.zeros(3, 2), torch.zeros(3, 2)), dynamic_shapes=[{0: rows}] * 2
    )
    x = np.zeros((9, 2), np.float32)
    given, made_up = random_inputs(graph.signature, samples(graph), {"x": x})
    assert given is x
    assert made_up.shape == (9, 2)
