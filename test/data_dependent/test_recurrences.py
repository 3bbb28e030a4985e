"""LSTM, GRU and RNN at any length."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fxkiln

slow = pytest.mark.slow

NETS = {
    "lstm": lambda: nn.LSTM(5, 8, 2),
    "gru": lambda: nn.GRU(5, 8, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(5, 8, 2, proj_size=3, bidirectional=True, bias=False),
    "relu": lambda: nn.RNN(5, 8, nonlinearity="relu"),
    "tanh": lambda: nn.RNN(5, 8, 2, dropout=0.5, batch_first=True),
}


@pytest.mark.parametrize("name", ["lstm", *(pytest.param(name, marks=slow) for name in list(NETS)[1:])])
def test_any_length_and_batch(name, matches_eager):
    calls = [(torch.randn(*shape, 5),) for shape in ((7, 3), (1, 1), (40, 13), (2, 50))]
    sizes = ({0: Dim("first"), 1: Dim("second")},)
    matches_eager(NETS[name]().eval(), *calls[0], also=calls[1:], dynamic_shapes=sizes)


@slow
@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_on_gpus(name, matches_eager, each_gpu):
    calls = [(torch.randn(*shape, 5),) for shape in ((7, 3), (1, 1), (20, 13))]
    sizes = ({0: Dim("first"), 1: Dim("second")},)
    matches_eager(NETS[name](), *calls[0], also=calls[1:], dynamic_shapes=sizes, target=each_gpu)


@slow
def test_the_module_does_not_grow_with_the_length(matches_eager):
    runs = [matches_eager(nn.GRU(5, 8), torch.randn(length, 5), torch.randn(1, 8)) for length in (20, 5000)]
    assert len(runs[0].report.dispatches) == len(runs[1].report.dispatches)


class Tagger(nn.Module):
    def __init__(self, net, total_length):
        super().__init__()
        self.net, self.total_length = net, total_length

    def forward(self, words, lengths):
        first = self.net.batch_first
        packed, final = self.net(pack_padded_sequence(words.transpose(0, int(first)), lengths, first, False))
        return pad_packed_sequence(packed, first, -1.0, self.total_length), packed.data, final


def sentences(longest, *lengths):
    return torch.randn(longest, len(lengths), 5), torch.tensor(lengths)


@slow
def test_packed_sequences(each_target, matches_eager):
    also = [sentences(7, 1, 1, 1), sentences(7, 2, 5, 7)]
    run = matches_eager(Tagger(NETS["gru"](), 7), *sentences(7, 6, 4, 1), also=also, target=each_target)
    for lengths in ((0, 1, 2), (8, 1, 2)):
        with pytest.raises(fxkiln.CallError, match="length of a sequence must be from 1"):
            run(*sentences(7, *lengths))


@slow
def test_packed_sequences_of_any_shape(matches_eager):
    batch = Dim("batch")
    sizes = ({0: Dim("length"), 1: batch}, {0: batch})
    also = [sentences(1, 1), sentences(30, 2, 25, 7, 9, 11)]
    matches_eager(Tagger(NETS["projected"](), None), *sentences(7, 6, 4, 1), also=also, dynamic_shapes=sizes)


@slow
@pytest.mark.parametrize("precision", [None, "int8"])
def test_threads_change_no_digit(precision):
    """More threads than cores come late to a step, or not at all."""
    net, x = nn.GRU(8, 256), torch.randn(300, 2, 8)
    compiled = fxkiln.capture(net, (x,)).lower(precision=precision).compile()
    assert "loop" in [dispatch.kind for dispatch in compiled.report.dispatches]
    want = compiled.load(threads=1)(x)[0]
    torch.testing.assert_close(want, net(x)[0], atol=2e-2 if precision else 1e-5, rtol=0)
    for run in (compiled.load(threads=2), compiled.load(threads=7)):
        assert all(torch.equal(run(x)[0], want) for _ in range(3))


def test_a_result_outlives_the_calls_that_reuse_what_its_layers_handed_over(assert_close):
    net, inputs = nn.LSTM(5, 8, 2), [torch.randn(length, 2, 5) for length in (30, 700, 1, 30)]
    run = fxkiln.compile(net, (inputs[0],), dynamic_shapes=({0: Dim("length")},))
    assert_close([run(x) for x in inputs], [net(x) for x in inputs])
