"""Random programs that nest masks, slices by value, branches, loops and grouped products.

They are FX graphs of PyTorch's operators, so that no time goes on Dynamo.
`FXKILN_TEST_SEEDS=100-400` runs more.
"""

import os
import random

import pytest
import torch
from torch import fx

import fxkiln
from fxkiln._base.signature import Symbol, TensorType
from fxkiln._decompose.build import build_graph
from fxkiln._graph.specs import TensorSpec

aten, higher_order = torch.ops.aten, torch.ops.higher_order

WIDTH = 4


class Writer:
    """Every value is f32[rows, WIDTH], with small integers in it, so no rounding can turn a decision."""

    def __init__(self, rng, depth=0):
        self.rng, self.depth = rng, depth
        self.root = torch.nn.Module()
        self.graph = fx.Graph()
        self.tracer = fx.proxy.GraphAppendingTracer(self.graph)

    def call(self, target, *args):
        return self.tracer.create_proxy("call_function", target, args, {})

    def finish(self, count, write):
        given = [fx.Proxy(self.graph.placeholder(f"x{n}"), self.tracer) for n in range(count)]
        self.graph.output([each.node for each in write(self, *given)])
        return fx.GraphModule(self.root, self.graph)

    def body(self, count, write):
        name = f"body{len(self.root._modules)}"
        self.root.add_module(name, Writer(self.rng, self.depth + 1).finish(count, write))
        return fx.Proxy(self.graph.get_attr(name), self.tracer)

    def program(self, x, y):
        """Any number of rows, from any number of rows of `x` and `y`."""
        for _ in range(self.rng.randint(1, 3 - self.depth)):
            steps = [self.mask, self.slice, self.assign, self.repeat, self.unique, self.join, self.product]
            steps += [self.cond, self.while_loop, self.scan] * (2 - self.depth)
            x, y = self.rng.choice(steps)(x, y) % 7 - 3, self.rng.choice([x, y])
        return x

    def row(self, x, y):
        return self.program(x, y).sum(0, keepdim=True) % 7 - 3

    def column(self, x):
        return x[:, self.rng.randrange(WIDTH)]

    def mask(self, x, y):
        return x[self.column(x) > self.rng.randint(-2, 2)]

    def slice(self, x, y):
        bound = (self.column(y).sum() % 5 - 2).long().item()
        return self.call(
            aten.slice.Tensor, x, 0, *self.rng.choice([(bound, None), (1, bound), (None, bound, 2)])
        )

    def assign(self, x, y):
        mask = self.column(x) < 1
        return x.index_put([mask], self.rng.choice([lambda v: v * 2, lambda v: v.cumsum(0)])(x[mask]))

    def repeat(self, x, y):
        return x.repeat_interleave((self.column(x) % 3).long(), 0)

    def unique(self, x, y):
        values, _, counts = self.call_many(aten._unique2.default, x, True, False, True)
        return (values + counts)[:, None] + y.sum(0)

    def call_many(self, target, *args):
        results = self.call(target, *args)
        return [results[n] for n in range(3)]

    def join(self, x, y):
        return torch.cat([y, x.flip(0)])

    def product(self, x, y):
        matrices = torch.stack([y.t() @ y % 5, x.t() @ x % 3])
        ends = torch.stack([(self.column(x) > 0).sum(), (self.column(x) < 9).sum()]).int()
        return self.call(torch.ops.transformers.grouped_mm_fallback.default, x, matrices, ends)

    def cond(self, x, y):
        sides = [self.body(2, lambda w, a, b: [w.program(a, b)]) for _ in range(2)]
        return self.call(higher_order.cond, self.column(y).sum() % 2 == 0, *sides, (x, y))[0]

    def while_loop(self, x, y):
        test = self.body(3, lambda w, n, *_: [n > 0])
        step = self.body(3, lambda w, n, a, b: [n - 1, (a + w.row(a, b)) % 7 - 3])
        return self.call(higher_order.while_loop, test, step, (self.column(y).sum() % 3, x), (y,))[1]

    def scan(self, x, y):
        step = self.body(3, lambda w, state, row, b: [w.row(state + row, b), state[0] * row])
        results = self.call(higher_order.scan, step, [y.sum(0, keepdim=True) % 7], [x], (y,))
        return results[1] + results[0]


def check_seeds(seeds, target):
    pytest.importorskip("transformers.integrations.moe")
    inputs = [
        TensorSpec("x", TensorType("f32", ("n", WIDTH))),
        TensorSpec("y", TensorType("f32", (3, WIDTH))),
    ]
    graphs = {
        f"seed{seed}": build_graph(
            Writer(random.Random(seed)).finish(2, lambda w, x, y: [w.program(x, y)]),
            inputs,
            symbols=[Symbol("n", example=6)],
        )
        for seed in seeds
    }
    module = fxkiln.compile(graphs, target=target)
    generator = torch.Generator().manual_seed(0)
    for name, graph in graphs.items():
        for count in (6, 1, 2, 11):
            x, y = (torch.randint(-3, 4, (rows, WIDTH), generator=generator).float() for rows in (count, 3))
            assert torch.equal(module[name](x, y)[0], graph.reference([x, y]).outputs[0]), (name, count)


def test_one_program():
    check_seeds([1], "cpu")


@pytest.mark.slow
def test_more_programs(each_target):
    first, end = map(int, os.environ.get("FXKILN_TEST_SEEDS", "0-18").split("-"))
    for start in range(first, end, 6):
        check_seeds(range(start, min(start + 6, end)), each_target)
