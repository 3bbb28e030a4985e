"""Seeded layers of awkward sizes, and what each must give: its operands rounded, and then summed in f64."""

import random
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F

from fxkiln._runtime import quantiser
from fxkiln.pipelines import parse_target

GROUP = 32


class Narrowing(NamedTuple):
    precision: str
    target: str = "cpu"
    beside_group_scales: bool = False

    @property
    def _features(self):
        return set(parse_target(self.target).features) if self.target.startswith("cpu") else set()

    @property
    def has_binary_scales(self):
        """On Zen 4 and 5, unless any weight of the function has a scale for each group."""
        is_zen = {"sse4a", "avx512vnni"} <= self._features
        return is_zen and self.precision == "int8" and not self.beside_group_scales

    @property
    def leaves_headroom(self):
        """On x86 with SSSE3 and no dot product of bytes."""
        return "ssse3" in self._features and not self._features & {"avx512vnni", "avxvnni"}


def in_groups(values, function):
    """Applies `function` to groups along the last axis, which zeros complete."""
    depth = values.shape[-1]
    groups = F.pad(values, (0, -depth % GROUP)).unflatten(-1, (-1, GROUP))
    return function(groups).flatten(-2)[..., :depth]


def rounded_activations(x, narrowing):
    def rounded(groups):
        top = groups.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
        if narrowing.leaves_headroom:
            top = top.maximum((groups[..., ::2] + groups[..., 1::2]).abs().amax(-1, keepdim=True))
        return (groups * (torch.tensor(127.0) / top)).round().double() * (top * (1 / 127))

    def by_powers_of_two(groups):
        halves = groups.double().unflatten(-1, (2, -1))
        top = halves.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
        step = ((top / 127.5).log2().floor() + 1).exp2()
        return ((halves / step).round() * step).flatten(-2)

    if narrowing.precision == "bf16":
        return x.bfloat16().double()
    return in_groups(x.float(), by_powers_of_two if narrowing.has_binary_scales else rounded)


def rounded_weights(w, narrowing):
    """`w` is [column, ..., depth]."""

    def searched(groups):
        whole, scales = quantiser.to_4_bits(groups.contiguous().numpy())
        return torch.from_numpy(whole * scales.astype("f8")[:, None]).view_as(groups)

    w, precision = w.detach().float(), narrowing.precision
    if precision == "int8":
        whole, scales = quantiser.to_8_bits(w.flatten(1).numpy())
        return torch.from_numpy(whole * scales.astype("f8")[:, None]).view(w.shape)
    return w.bfloat16().double() if precision == "bf16" else in_groups(w, searched)


def linear_reference(x, weight, narrowing):
    return rounded_activations(x, narrowing) @ rounded_weights(weight, narrowing).t()


class Linear(nn.Linear):
    def reference(self, x, narrowings, got):
        return [linear_reference(x, self.weight, narrowings[self.weight]) + self.bias]


class LeftWeight(Linear):
    def forward(self, x):
        return self.weight @ x + self.bias[:, None]

    def reference(self, x, narrowings, got):
        return [super().reference(x.transpose(-1, -2), narrowings, got)[0].transpose(-1, -2)]


class Batched(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return x @ self.weight

    def reference(self, x, narrowings, got):
        return [
            torch.stack(
                [
                    linear_reference(a, w.t(), narrowings[self.weight])
                    for a, w in zip(x, self.weight, strict=True)
                ]
            )
        ]


class Convolution(nn.Conv2d):
    def reference(self, x, narrowings, got):
        narrowing = narrowings[self.weight]
        parts = x.movedim(1, -1).unflatten(-1, (self.groups, -1))
        x = rounded_activations(parts, narrowing).flatten(-2).movedim(-1, 1)
        weight = rounded_weights(self.weight.movedim(1, -1), narrowing).movedim(-1, 1)
        return [self._conv_forward(x, weight, self.bias.double())]


class Patches(nn.Conv2d):
    def reference(self, x, narrowings, got):
        rows = F.unfold(x, self.kernel_size, stride=self.stride).transpose(1, 2)
        y = linear_reference(rows, self.weight.flatten(1), narrowings[self.weight]) + self.bias
        return [y.transpose(1, 2).reshape(got[0].shape)]


class Chain(nn.Module):
    """Each result is rounded where it is made. A reference starts from the module's own previous result."""

    def __init__(self, *sizes):
        super().__init__()
        self.first, self.second, self.third = map(Linear, sizes, sizes[1:])

    def forward(self, x):
        hidden = self.first(x).relu()
        normal = F.layer_norm(self.second(hidden), (self.second.out_features,))
        return hidden, normal, self.third(normal)

    def reference(self, x, narrowings, got):
        (first,), (second,), (third,) = (
            layer.reference(value, narrowings, got)
            for layer, value in ((self.first, x), (self.second, got[0]), (self.third, got[1]))
        )
        return [first.relu(), F.layer_norm(second, second.shape[-1:]), third]


class Tables(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.tied, self.alone = nn.Embedding(rows, columns), nn.Embedding(rows, columns)

    def forward(self, ids):
        looked_up = self.tied(ids)
        return looked_up, self.alone(ids), F.linear(looked_up, self.tied.weight)

    def reference(self, ids, narrowings, got):
        narrowing = narrowings[self.tied.weight]
        tables = (rounded_weights(table.weight, narrowing)[ids] for table in (self.tied, self.alone))
        return [*tables, linear_reference(got[0], self.tied.weight, narrowing)]


class Cases(nn.Module):
    """All in one module, which compiles much sooner than one for each."""

    def __init__(self, seed, kinds=None):
        super().__init__()
        torch.manual_seed(seed)
        cases = [case for name, case in _cases(random.Random(seed)).items() if kinds is None or name in kinds]
        self.layers = nn.ModuleList(layer for layer, _ in cases)
        self.inputs = tuple(x for _, x in cases)

    def forward(self, *inputs):
        results = (layer(x) for layer, x in zip(self.layers, inputs, strict=True))
        return [list(each) if isinstance(each, tuple) else [each] for each in results]

    def check(self, results, report):
        """Against the precision that the report gives for each weight."""
        assert not report.not_narrowed
        has_int4 = any(each.precision == "int4" for each in report.narrowed)
        narrowings = {
            self.get_parameter(each.weight): Narrowing(each.precision, report.target, has_int4)
            for each in report.narrowed
        }
        for layer, x, got in zip(self.layers, self.inputs, results, strict=True):
            for mine, want in zip(got, layer.reference(x, narrowings, got), strict=True):
                error = (mine - want).abs().max() / want.abs().max()
                assert mine.shape == want.shape and error < 5e-6, (layer, x.shape, error)


def _cases(pick):
    def size(least, most):
        return pick.choice([pick.randint(least, most), max(pick.randint(least, most) // 16 * 16, least)])

    def values(*shape):
        """Of very different sizes from one channel to the next, as a language model's are."""
        return torch.randn(shape) * torch.randn(shape[-1]).mul(1.5).exp()

    depth, columns, channels, groups = size(16, 200), size(8, 150), size(16, 70), pick.choice([1, 1, 2])
    window = {"stride": pick.choice([1, 2]), "padding": pick.choice([0, 1]), "dilation": pick.choice([1, 2])}
    patch = pick.choice([3, 4, 7])
    return {
        "rows": (Linear(depth, columns), values(pick.randint(5, 150), depth)),
        "one row": (Linear(depth, columns), values(1, depth)),
        "few rows": (Linear(depth, size(8, 300)), values(pick.randint(2, 4), depth)),
        "left": (LeftWeight(depth, columns), values(2, depth, pick.randint(2, 20))),
        "batched": (Batched(3, depth, columns), values(3, pick.randint(1, 20), depth)),
        "window": (
            Convolution(
                channels * groups, size(8, 40) * groups, (pick.randint(1, 3), 2), groups=groups, **window
            ),
            values(2, channels * groups, pick.randint(5, 9), pick.randint(5, 9)),
        ),
        "patches": (Patches(3, size(8, 40), patch, patch), values(2, 3, 2 * patch, 3 * patch)),
        "chain": (Chain(depth, size(16, 150), size(90, 200), columns), values(pick.randint(5, 40), depth)),
        "tables": (Tables(rows := size(16, 100), depth), torch.randint(rows, (2, pick.randint(1, 5)))),
    }
