"""An operation for a whole recurrent net. PyTorch 2.13's own fix the length of their input when exported."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

CELLS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

_LIBRARY = torch.library.Library("fxkiln", "FRAGMENT")
_LIBRARY.define(
    "recurrent(str cell, Tensor x, Tensor? batch_sizes, Tensor[] hidden, Tensor[] weights, bool has_biases,"
    " int layers, bool is_bidirectional, bool batch_first) -> Tensor[]"
)
RECURRENT = torch.ops.fxkiln.recurrent.default


def _run(cell: str, x: Tensor, batch_sizes: Any, hidden: Any, weights: Any, *options: Any) -> list[Tensor]:
    has_biases, layers, is_bidirectional, batch_first = options
    shared = (
        hidden if cell == "lstm" else hidden[0],
        weights,
        has_biases,
        layers,
        0.0,
        False,
        is_bidirectional,
    )
    arguments = (x, *shared, batch_first) if batch_sizes is None else (x, batch_sizes, *shared)
    return list(getattr(torch, cell)(*arguments))


def _results(cell: str, x: Tensor, batch_sizes: Any, hidden: Sequence[Tensor], *rest: Any) -> list[Tensor]:
    *_, is_bidirectional, batch_first = rest
    width = hidden[0].shape[2] * (1 + is_bidirectional)
    y = (
        x.new_empty(x.shape[1], x.shape[0], width).transpose(0, 1)
        if batch_first
        else x.new_empty(*x.shape[:-1], width)
    )
    return [y, *(part.new_empty(part.shape) for part in hidden)]


_LIBRARY.impl("recurrent", _run, "CompositeExplicitAutograd")
torch.library.register_fake("fxkiln::recurrent", _results, lib=_LIBRARY)
