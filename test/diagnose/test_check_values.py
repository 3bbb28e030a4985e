"""`check` compares graphs that draw random numbers, and makes up only values that a graph accepts."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxkiln
from fxkiln._diagnose.against_eager import compare_outputs, run_reference
from fxkiln._graph.specs import RANDOM_STATE

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout(x.clone(), 0.5, inplace=True),
    "channel dropout": lambda x: F.dropout1d(x, 0.5) + F.alpha_dropout(x, 0.5, True),
    "in place": lambda x: x.clone().uniform_(1, 2) + x.clone().normal_() + x.clone().bernoulli_(0.3),
    "distributions": lambda x: x.clone().exponential_() + torch.normal(x, 2.0) + F.gumbel_softmax(x),
    "integers": lambda x: x[:, torch.randperm(6)] + torch.randint(9, (8,)) + x[0].abs().multinomial(1),
    "attention": lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.4),
    "halves": lambda x: (torch.rand_like(x.bfloat16()) + 2**-9).log() + F.rrelu(x, training=True),
    "branches": lambda x: torch.cond(x.sum() > 1e9, torch.rand_like, torch.randn_like, (x,)) + torch.rand(8),
    "layers": nn.LSTM(8, 4, num_layers=2, dropout=0.5),
}


@pytest.mark.parametrize("name", DRAWS)
def test_eager_is_given_the_random_values_of_the_graph(name):
    x = torch.randn(2, 6, 8)
    graph = fxkiln.capture(DRAWS[name], (x,))
    state, other = ({RANDOM_STATE: torch.tensor([n, 7], dtype=torch.int32)} for n in (1, 2))
    got, want = graph.evaluate([x], state), run_reference(graph, [x], state)
    assert torch.equal(got.weights[RANDOM_STATE], want.weights[RANDOM_STATE])
    for reference, same in ((want, True), (run_reference(graph, [x], other), False)):
        comparisons = compare_outputs(graph.signature, got.outputs, reference.outputs, 1e-2)
        assert comparisons[0].ok == same, comparisons[0]


def write(tmp_path, parameters, *lines):
    (tmp_path / "graph.txt").write_text("\n    ".join([f"def forward(self, {parameters}):", *lines]) + "\n")


def test_values_are_compared_beside_and_behind_a_random_operation(command, tmp_path):
    lines = "y = x.sin()", "z = torch.nn.functional.dropout(y, 0.5, True)", "w = z.exp()", "return (y, w)"
    write(tmp_path, 'x: "f32[4, 32]"', *lines)
    comparisons = command("check graph.txt --json --calls 2").json["comparisons"]
    assert [each["name"] for each in comparisons] == [f"call {c}, output {n}" for c in (1, 2) for n in (0, 1)]
    found = command("check graph.txt --json --tolerance 0", status=1).json
    assert not any(each["ok"] for each in found["comparisons"])
    assert found["fault"]["node"] == "y"


def test_a_graph_with_nothing_to_compare_does_not_pass(command, tmp_path):
    write(tmp_path, 'x: "f32[4]"', "y = x.sin()", "return (None,)")
    assert "nothing can be compared" in command("check graph.txt", status=2).err


@pytest.mark.parametrize(
    "index", ["torch.cumsum(m, 1) * m + 1", "m * m * m * 40", "(m - 1) * 50", "(f * 44).long()"]
)
def test_made_up_values_give_indices_in_range(command, tmp_path, index):
    parameters = 'm: "i64[1, 40]", f: "f32[1, 40]", table: "f32[44, 4]"'
    write(tmp_path, parameters, f"i = {index}", "y = torch.nn.functional.embedding(i, table)", "return (y,)")
    assert "PASS" in command("check graph.txt").out


def test_the_graph_is_not_blamed_for_made_up_indices(command, tmp_path):
    write(tmp_path, 'year: "i64[3]", table: "f32[9]"', "i = year - 2000", "y = table[i]", "return (y,)")
    assert "made up for year do not suit" in command("check graph.txt", status=2).err
    assert "made up" not in command("check graph.txt --input=year=3xi64=1 --random-inputs", status=2).err
    assert "PASS" in command("check graph.txt --input=year=3xi64=2004 --random-inputs").out


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_dropout_between_recurrent_layers_is_applied(kind, assert_close):
    model, x = (
        kind(3, 4, num_layers=2, dropout=1.0, bidirectional=True, batch_first=True),
        torch.randn(2, 2, 3),
    )
    assert_close(fxkiln.capture(model, (x,)).evaluate([x]).outputs, model(x))
