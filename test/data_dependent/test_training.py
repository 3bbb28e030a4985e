"""Training steps with sizes from data, branches, loops, experts and recurrent nets."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fxkiln


def masked(layer, x, lengths):
    return F.cross_entropy(layer(x[lengths > 2, 0]), lengths[lengths > 2] % 5)


def branching(layer, x, lengths):
    return torch.cond(lengths[0] > 2, lambda: layer(x).sin(), lambda: layer(x * 2), ()).square().mean()


def scanning(layer, x, lengths):
    def step(state, row):
        state = (layer(state) + row).tanh()
        return state, state * 2

    return scan(step, x[:, 0].clone(), x.transpose(0, 1))[1].square().mean()


def mapping(layer, x, lengths):
    return map_rows(lambda row: layer(row).tanh(), x).square().mean()


def repeating(layer, x, lengths):
    start = (torch.tensor(0), layer(x))
    return (
        while_loop(lambda n, y: n < lengths[0], lambda n, y: (n + 1, layer(y).tanh()), start)[1]
        .square()
        .mean()
    )


def routed(experts, x, lengths):
    ends = lengths[:3].cumsum(0).int()
    return (
        torch.ops.transformers.grouped_mm_fallback(x.flatten(0, 1) * experts[1], experts[0], ends)
        .square()
        .mean()
    )


def experts():
    pytest.importorskip("transformers.integrations.moe")
    return nn.ParameterList([torch.randn(3, 5, 4), torch.randn(5)])


def recurring(net, x, lengths):
    y, final = net(x)
    return y.square().mean() + final[-1].sum()


def packed(net, x, lengths):
    y, final = net(pack_padded_sequence(x, lengths, True, False))
    return pad_packed_sequence(y)[0].square().mean() + final[-1].sum()


CASES = {
    **{f.__name__: (lambda: nn.Linear(5, 5), f) for f in (masked, branching, scanning, mapping, repeating)},
    "routed": (experts, routed),
    "lstm": (lambda: nn.LSTM(5, 4, 2, batch_first=True), recurring),
    "relu": (lambda: nn.RNN(5, 4, nonlinearity="relu", bias=False, batch_first=True), recurring),
    "tanh": (lambda: nn.RNN(5, 4, batch_first=True), recurring),
    "packed": (lambda: nn.GRU(5, 4, bidirectional=True, batch_first=True), packed),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_updates_match_eager(name, assert_close):
    make, loss_fn = CASES[name]
    model, is_recurrent = make(), loss_fn in (recurring, packed)
    eager = copy.deepcopy(model)
    batches = [
        (torch.randn(6, 9, 5), torch.tensor([7, 0 + is_recurrent, 9, 1, 3, 2])),
        (torch.randn(6, 4 if is_recurrent else 9, 5), torch.tensor([2, 4, 3, 1, 1, 3])),
    ]
    sizes = ({1: Dim("length")} if is_recurrent else {}, {})
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, eager)]
    step = fxkiln.compile_step(model, loss_fn, optimizers[0], batches[0], dynamic_shapes=sizes)
    for batch in batches:
        mine, theirs = ([p.detach().clone() for p in each.parameters()] for each in (model, eager))
        optimizers[1].zero_grad()
        (loss := loss_fn(eager, *batch)).backward()
        optimizers[1].step()
        assert_close(step(*batch), loss.detach())
        for new, old, wanted_new, wanted_old in zip(
            model.parameters(), mine, eager.parameters(), theirs, strict=True
        ):
            assert_close(new.detach() - old, wanted_new.detach() - wanted_old, 1e-3)
