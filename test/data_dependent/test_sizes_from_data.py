"""Sizes that depend on tensor values, inside a graph and in its results."""

import numpy as np
import pytest
import torch
from cuda_double import control
from data_cases import SIZES, matrices, rows, scaled_where_negative
from torch import nn
from torch.export import Dim

import fxkiln

QUICK = ["masks", "unique", "slices"]


def test_some_cases(check_calls):
    check_calls({name: SIZES[name] for name in QUICK}, threads=2)


@pytest.mark.slow
def test_every_case(check_calls, each_target):
    check_calls(SIZES, each_target)


def test_a_count_that_cancels_is_never_read(matches_eager):
    run = matches_eager(scaled_where_negative, *matrices()[0], also=matrices()[1:])
    assert not run.signature.data_sizes


def test_results_of_every_kind(each_target, assert_close, tmp_path):
    run = fxkiln.compile(
        lambda x: rows(x) * 2, matrices()[0], dynamic_shapes=({0: Dim("n")},), target=each_target
    )
    run.save(tmp_path / "rows.vmfb")
    loaded = fxkiln.load(tmp_path / "rows.vmfb")
    for x in (*(x for (x,) in matrices()), torch.randn(1, 4), torch.randn(700, 4)):
        assert_close(run(x), rows(x) * 2)
        np.testing.assert_array_equal(loaded(x.numpy()), rows(x) * 2)
        np.testing.assert_array_equal(run(run.to_device(x)).numpy(), rows(x) * 2)


def test_cuda_frees_results_whose_size_it_found(cuda, matches_eager):
    x = torch.randn(10, 4)
    run, before = matches_eager(rows, x, target=cuda), control.live_bytes()
    for _ in range(5):
        run(x)
    assert control.live_bytes() <= before


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x, index):
        x += 1
        self.total += 1
        self.total += rows(x)[index].sum(0)
        return x


@pytest.mark.parametrize(
    "target", ["cpu", *(pytest.param(t, marks=pytest.mark.slow) for t in ("cuda", "vulkan"))]
)
def test_a_failed_guard_changes_nothing(target, request, matches_eager):
    target = target if target == "cpu" else request.getfixturevalue(target)
    run = matches_eager(Tally(), torch.randn(9, 4).abs(), torch.tensor([8, 0]), target=target)
    x, before = -torch.ones(9, 4), run.get_state()["total"]
    with pytest.raises(fxkiln.CallError, match="index out of range"):
        run(x, torch.tensor([0, 0]))
    assert (x == -1).all()
    np.testing.assert_array_equal(run.get_state()["total"], before)


@pytest.mark.slow
def test_impossible_sizes_are_refused():
    functions = {
        "filled": lambda x, n: x.new_ones(n.item()),
        "equal": lambda x, n: rows(x) + x[:3],
        "narrowed": lambda x, n: x.narrow(0, 2, n.item()),
        "largest": lambda x, n: rows(x).max(),
        "assigned": lambda x, n: x.index_put([x[:, 0] > 0], x[:3]),
    }
    x = -torch.ones(9, 4)
    run = fxkiln.compile({name: fxkiln.capture(f, (x, torch.tensor(3))) for name, f in functions.items()})
    for name, n in [("filled", -1), ("filled", 2**40), ("narrowed", 8), *((name, -1) for name in functions)]:
        with pytest.raises(fxkiln.CallError):
            run[name](x, torch.tensor(n))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_embedding_bag_with_a_dynamic_batch(mode, matches_eager, each_target):
    calls = [
        (torch.randint(9, (n,)), torch.tensor(starts))
        for n, starts in ((7, [0, 2, 2, 6]), (30, [0]), (2, [0, 1, 2]))
    ]
    sizes = ({0: Dim("words")}, {0: Dim("bags")})
    matches_eager(
        nn.EmbeddingBag(9, 5, mode=mode), *calls[0], also=calls[1:], dynamic_shapes=sizes, target=each_target
    )


def test_a_dump_that_assigns_as_many_rows_as_a_mask_selects(tmp_path):
    (dump := tmp_path / "dump.txt").write_text(
        'def forward(self, table: "f32[6, 4]", chosen: "b8[6]", n: "Sym(s0)", rows: "f32[s0, 4]"):\n'
        "    filled = torch.ops.aten.index_put.default(table, [chosen], rows)\n"
        "    return filled\n"
    )
    run, table = fxkiln.compile(dump), torch.randn(6, 4)
    for count in (2, 5):
        chosen, new = torch.randperm(6) < count, torch.randn(count, 4)
        assert torch.equal(run(table, chosen, count, new), table.index_put([chosen], new))
    with pytest.raises(fxkiln.CallError, match="another number of elements"):
        run(table, chosen, 3, new[:3])
