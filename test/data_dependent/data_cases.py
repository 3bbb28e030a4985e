"""Small functions with sizes from data or with control flow, each with the calls to compare."""

import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop


def matrices():
    """So that `x[:, 0] > 0` holds for some rows, for none, for one and for all."""
    x = torch.randn(9, 4, generator=torch.Generator().manual_seed(0))
    one = -x.abs()
    one[5, 0] = 2
    return [(x,), (-x.abs(),), (one,), (x.abs(),)]


def integers():
    rows = [3, 0, 3, 1, 7, 1], [2] * 6, [0] * 6, [5, 4, 3, 2, 1, 0]
    return [(torch.tensor(row),) for row in rows]


def with_numbers(*numbers):
    return [(matrices()[0][0], torch.tensor(number)) for number in numbers]


def rows(x):
    return x[x[:, 0] > 0]


def scaled_where_negative(x):
    y = x.clone()
    y[y < 0] *= 0.1
    y[x > 0] = x[x > 0].log() + y[x > 0]
    y[x[:, 0] > 0] += x[0]
    return y


def assigned_from_product(x):
    y = torch.zeros_like(x)
    y[x[:, 0] > 0] = rows(x) @ x[:4]
    return y


def written_up_to(x, n):
    y = x.clone()
    y[: n.item()] = 1
    return y


def split_by_counts(x, n):
    first, second = x.split([n.item(), 9 - n.item()])
    return first.sum(0), second * 2


def checked_length(x, n):
    length = n.item()
    torch._check(length >= 0)
    torch._check(length <= 9)
    return x[:length] + torch.arange(length)[:, None] + torch.ones(length, 4)


SIZES = {
    "nonzero": (lambda x: ((x > 0).nonzero(), torch.where(x[0] > 0)[0], (x[0, 0] > 0).nonzero()), matrices()),
    "masks": (
        lambda x: (x[x > 0], x[:, x[0] > 0], x.masked_select(x[:, :1] > 0), x[x[:, 0] > 0, 1]),
        matrices(),
    ),
    "reduced": (lambda x: (rows(x).sum(0), rows(x).mean(), rows(x).shape[0], rows(x).softmax(0)), matrices()),
    "products": (lambda x: (rows(x) @ x.t(), rows(x).t() @ rows(x), rows(x) @ rows(x).t()), matrices()),
    "views": (lambda x: (rows(x)[1:], rows(x)[:2], rows(x)[-3::2], rows(x).view(-1, 2).flip(0)), matrices()),
    "joined": (lambda x: (torch.cat([x[x > 1], x[0], x[x < 0]]), torch.stack([rows(x)] * 2)), matrices()),
    "nested": (lambda x: (y := rows(x))[y[:, 1] > 0].cumsum(0).sort(0)[0], matrices()),
    "assigned_from_product": (assigned_from_product, matrices()),
    "unique": (lambda i: i.unique(return_inverse=True, return_counts=True), integers()),
    "unique_rows": (lambda i: (i.view(3, 2) // 2).unique(dim=0, return_counts=True), integers()),
    "consecutive": (lambda i: i.unique_consecutive(return_inverse=True, return_counts=True), integers()),
    "bincount": (lambda i: (i.bincount(), i[i > 2].bincount(minlength=5), i.bincount(i * 0.5)), integers()),
    "repeated": (lambda i: (i.repeat_interleave(i), i[:, None].repeat_interleave(i % 2, 0)), integers()),
    "slices": (
        lambda x, n: (x[: n.item()], x[n.item() :, 1], x[1 : n.item() : 2]),
        with_numbers(3, 0, -2, 2**40),
    ),
    "written_up_to": (written_up_to, with_numbers(3, 0, -2, 20)),
    "split_by_counts": (split_by_counts, with_numbers(3, 0, 9)),
    "checked_length": (checked_length, with_numbers(3, 0, 9)),
}


def collatz(i):
    def step(count, n):
        return count + 1, torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, ())

    return while_loop(lambda _, n: n > 1, step, (torch.zeros((), dtype=torch.int64), i.sum()))


def swapped(x):
    def step(n, a, b):
        return n + 1, b.clone(), a + x[n[None]][0]

    return while_loop(
        lambda n, a, b: n < 2 * (x[:, 0] > 0).sum() // 3, step, (torch.tensor(0), x[0] * 2, x[1] * 3)
    )


def first_if_any(x):
    chosen = rows(x)
    return torch.cond(
        chosen.shape[0] > 0, lambda: chosen.gather(0, x[:1].long() * 0)[0], lambda: x[0] * 0, ()
    )


def running(x):
    def step(state, row):
        state = (state @ x[:4] + row).tanh()
        return state, (state * 2, state.sum())

    return scan(step, x[0].clone(), x, reverse=True)


FLOW = {
    "cond": (
        lambda x: torch.cond(x.sum() > 0, lambda: (x.sin(), x[0] + 1), lambda: (x @ x[:4], -x[1]), ()),
        matrices(),
    ),
    "division": (lambda i: torch.cond(i[0] != 0, lambda: i // i[0], lambda: i * 0, ()), integers()),
    "other_shapes": (
        lambda x: torch.cond(x[0, 1] > 0, lambda: x[:2] + 1, lambda: rows(x), ()) * 2,
        matrices(),
    ),
    "first_if_any": (first_if_any, matrices()),
    "collatz": (collatz, integers()),
    "swapped": (swapped, matrices()),
    "counter": (
        lambda x: while_loop(lambda n, y: n < 5, lambda n, y: (n + 1, y + x[n]), (0, x[0] * 2)),
        matrices(),
    ),
    "running": (running, matrices()),
    "mapped": (lambda x: map_rows(lambda row: row[row > 0].sum() + row, x), matrices()),
    "nested_loops": (
        lambda x: scan(lambda r, y: scan(lambda c, z: (c + y * z, c * 1), r * 0.5, x), x[0] * 1, x),
        matrices(),
    ),
}
