"""Small programs, one for each kind of thing that a model may do.

Each returns a model, a function from a call's number (0 to 2) to its arguments, and its dynamic shapes.
"""

import dataclasses
from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

PROGRAMS = {}
BOTH = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


class Holding(nn.Module):
    """A module with the given children, parameters and buffers, whose forward is `function(self, ...)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if isinstance(member, nn.Module | nn.Parameter):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member, persistent=not name.startswith("derived"))

    def forward(self, *args):
        return self.function(self, *args)


@program
def buffers_and_parameters_in_lists():
    def forward(self, x):
        rows = torch.cat([self.token, self.table[self.order], x])
        return rows * self.derived_scale

    table, token = nn.Parameter(randn(9, 5)), nn.Parameter(randn(1, 5))
    model = Holding(forward, table=table, token=token, order=torch.tensor([8, 2]), derived_scale=randn(5))
    return model, lambda n: (randn(3, 5),), None


@program
def tied_weights():
    model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 11, bias=False))
    model[2].weight = model[0].weight
    return model, lambda n: (torch.randint(11, (2, 3)),), None


Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    content: torch.Tensor
    label: str


@program
def nested_arguments_and_results():
    def function(named, pair, unused, count):
        total = named["a"] + named["b"][1] * pair.high
        return {"box": Box(total * count, "sum"), "rest": [Pair(*total.aminmax()), None, 3], "same": pair.low}

    def arguments(n):
        return {"a": randn(4), "b": (randn(2), randn(4))}, Pair(randn(3), randn(1)), randn(7), 2

    return function, arguments, None


@program
def autocast_region():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            narrow = self.layer(x).relu()
        return narrow, x.sum(1)

    return Holding(forward, layer=nn.Linear(16, 8)), lambda n: (randn(3, 16),), None


@program
def cond_with_an_index_that_only_one_branch_may_use():
    def function(x, index):
        return torch.cond(index.max() < 4, lambda x, i: x[i] * 2, lambda x, i: x[:2].cos(), (x, index))

    return function, lambda n: (randn(4, 3), torch.tensor([1, 3 + 50 * (n % 2)])), None


@program
def complex_values():
    def forward(self, x, z):
        rotated = torch.view_as_complex(x.unflatten(-1, (-1, 2))) * self.derived_turns
        return torch.view_as_real(rotated).flatten(-2), rotated * z.conj(), torch.fft.rfft(x).abs()

    model = Holding(forward, derived_turns=torch.polar(torch.ones(3, 4), randn(3, 4)))
    return model, lambda n: (randn(3, 8), randn(4, dtype=torch.complex64)), None


@program
def numbers_read_from_tensors():
    def function(x, row):
        return x[row.item()] * x.max().item(), x.argmax().item()

    return function, lambda n: (randn(4, 3), torch.tensor(n)), None


@program
def recurrent_layers():
    def forward(self, x):
        return self.gru(self.lstm(x)[0])

    model = Holding(forward, lstm=nn.LSTM(4, 5, batch_first=True), gru=nn.GRU(5, 3, batch_first=True))
    return model, lambda n: (randn(2, 3, 4),), None


@program
def attention_then_merged_heads():
    def function(x):
        q, k, v = x.view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return heads.transpose(1, 2).contiguous().view(15, 8)

    return function, lambda n: (randn(3, 5, 24),), None


@program
def attention_with_grouped_heads_and_masks():
    def function(q, k, v, visible, bias):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v, visible, enable_gqa=True), attend(q, k, v, bias, scale=0.3, enable_gqa=True)

    def arguments(n):
        rows, columns = (3, 1, 18)[n], (5, 9, 2)[n]
        visible = randn(2, 1, rows, columns) > 0
        visible[0, 0, 0] = False
        return randn(2, 4, rows, 8), *randn(2, 2, 2, columns, 8), visible, randn(rows, columns)

    rows, columns = Dim("rows"), Dim("columns")
    shapes = ({2: rows}, {2: columns}, {2: columns}, {2: rows, 3: columns}, {0: rows, 1: columns})
    return function, arguments, shapes


@program
def attention_in_half_precision():
    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=0.15)

    return function, lambda n: (*randn(3, 2, 3, 6, 16).half(), torch.ones(6, 6).triu().bool()), None


@program
def multihead_attention_with_dynamic_batch_and_length():
    def forward(self, x):
        return self.attention(x, x, x)

    model = Holding(forward, attention=nn.MultiheadAttention(24, 3, batch_first=True)).eval()
    return model, lambda n: (randn((3, 1, 4)[n], (7, 5, 1)[n], 24),), (BOTH,)


@program
def product_then_merged_heads_then_linear():
    def forward(self, scores, values):
        return self.layer((scores @ values).transpose(1, 2).flatten(2))

    return Holding(forward, layer=nn.Linear(48, 20)), lambda n: (randn(2, 3, 9, 9), randn(2, 3, 9, 16)), None


@program
def views_that_merge_and_split_dynamic_sizes():
    def function(x):
        rows, columns = x.shape[:2]
        return x.view(rows * columns, 12) * 2, x.view(rows, columns, 6, 2).transpose(1, 2) - 1, rows * columns

    return function, lambda n: (randn((5, 1, 2)[n], (3, 4, 1)[n], 3, 4),), (BOTH,)


@program
def long_product_with_dynamic_rows():
    return torch.matmul, lambda n: (randn(2 + n, 4 - n, 4100), randn(4100, 33)), (BOTH, None)


@program
def constant_indices_with_a_dynamic_batch():
    return lambda x: x[..., torch.tensor([9, 0, 4])], lambda n: (randn(3 - n, 1, 10),), ({0: Dim("batch")},)


@program
def derived_dimensions_and_an_integer_argument():
    def function(short, long, start):
        return short + long[1::2], long[start:].cumsum(0) / start

    size = Dim("size", min=4)
    return (
        function,
        lambda n: (randn(4 + n), randn(9 + 2 * n), 3 + n),
        ({0: size}, {0: 2 * size + 1}, Dim.DYNAMIC),
    )


@program
def image_layers_with_a_dynamic_height_and_width():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2, padding=1),
        nn.Upsample(scale_factor=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ConvTranspose2d(4, 3, 2, stride=2),
        nn.AdaptiveAvgPool2d((3, 2)),
    )
    return model, lambda n: (randn(1, 2, 12 + 3 * n, 20 - 5 * n),), ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)


@program
def best_few_of_many():
    return lambda x: (*x.topk(5), *x.T.topk(20, 0, largest=False)), lambda n: (randn(2, 1001),), None


@program
def long_stable_sort():
    def arguments(n):
        x = randn(2, 5000).round(decimals=2)
        x[0, :4] = torch.tensor([torch.nan, -0.0, -torch.inf, torch.nan])
        return (x,)

    return lambda x: (*x.sort(stable=True), x.T.argsort(dim=0, descending=True, stable=True)), arguments, None


@program
def argument_updated_in_place():
    def function(weight, step):
        before = step @ weight
        weight.sub_(step, alpha=0.5)
        weight[:, 1].zero_()
        return before, weight

    return function, lambda n: (randn(256, 256), randn(256, 256)), None


@program
def cache_in_an_argument():
    def function(cache, places, new):
        cache[:, places] = new
        return cache.mean(1)

    return function, lambda n: (randn(3, 20, 8), torch.arange(4) + 5 * n, randn(3, 4, 8)), None


@program
def cache_in_a_buffer():
    def forward(self, place, new):
        self.rows[place] += new
        self.calls = self.calls + 1
        return self.rows.sum(0) / self.calls

    model = Holding(forward, rows=torch.zeros(6, 4), calls=torch.tensor(0))
    return model, lambda n: (torch.tensor([n % 2]), randn(1, 4)), None


@program
def buffers_that_are_assigned():
    def forward(self, x):
        oldest = self.first
        self.first, self.second = self.second, x
        self.mean.data = 0.9 * self.mean.data + 0.1 * x
        self.total.data.add_(x)
        return oldest, self.mean + self.total

    model = Holding(forward, **{name: randn(3) for name in ("first", "second", "mean", "total")})
    return model, lambda n: (randn(3),), None


@program
def cache_written_at_an_integer_position():
    def forward(self, new, start):
        end = start + new.shape[0]
        self.derived_rows[start:end] = new
        return self.derived_rows[:end].softmax(0), self.derived_rows[:start].sum(0)

    model = Holding(forward, derived_rows=torch.zeros(16, 4))
    calls = ((3, 2), (1, 5), (4, 0))
    return model, lambda n: (randn(calls[n][0], 4), calls[n][1]), ({0: Dim("length", max=8)}, Dim.DYNAMIC)


@program
def cache_written_at_a_position_in_a_buffer():
    def forward(self, new):
        start = self.position.item()
        self.rows[:, start : start + 2] = new + self.rows[:, start + 1 : start + 3]
        self.position += 2
        return self.rows.sum(1)

    return Holding(forward, rows=randn(3, 9), position=torch.tensor(0)), lambda n: (randn(3, 2),), None


@program
def batch_norm_statistics():
    return (
        nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.BatchNorm2d(3)).train(),
        lambda n: (randn(4, 3, 2, 5) + n,),
        None,
    )


@program
def negative_indices():
    def function(x, index, rows):
        return x.index_put((index,), rows), x.index_put((index,), rows, accumulate=True), x[index]

    return function, lambda n: (randn(5, 3), torch.tensor([-1 - n, 1]), randn(2, 3)), None


@program
def concatenated_arguments():
    return lambda x, y: (torch.cat([x, y]), x + 1), lambda n: (randn(3, 5), randn(2, 5)), None


@program
def dropout_that_keeps_everything_then_a_sum():
    return lambda x: F.dropout(x, 1e-12).sum(1), lambda n: (randn(7, 40),), None


@program
def long_half_precision_sums():
    def function(a, b):
        return a @ b, a.sum(-1)

    return function, lambda n: (torch.rand(2, 3, 9000).half(), torch.rand(2, 9000, 5).half()), None


@program
def mean_loss_over_many_rows():
    return F.nll_loss, lambda n: (-torch.rand(5000, 70), torch.randint(70, (5000,))), None


@program
def gradients_of_a_grouped_convolution():
    def function(grad, x, weight):
        geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 3)
        return torch.ops.aten.convolution_backward(grad, x, weight, [12], *geometry, [True] * 3)

    return function, lambda n: (randn(2, 12, 5, 5), randn(2, 6, 5, 5), randn(12, 2, 1, 1)), None


@program
def tall_integer_buffer():
    model = Holding(
        lambda self, s: self.codes * s, codes=torch.randint(-128, 128, (66000, 3), dtype=torch.int8)
    )
    return model, lambda n: (randn(66000, 1),), None


@program
def empty_and_scalar_tensors():
    def function(nothing, one):
        return nothing.sum(0) + one, nothing * one, nothing.T @ nothing, one.exp()

    return function, lambda n: (randn(0, 3), randn(())), None


@program
def attributes_that_only_cache_or_record():
    def forward(self, x):
        if getattr(self, "ramp", None) is None:
            self.ramp = torch.arange(4.0).sqrt()
        self.last_input, self.count = x, getattr(self, "count", 0) + 1
        self.total += x
        return self.total * self.ramp

    return Holding(forward, total=torch.zeros(4)), lambda n: (randn(4),), None
