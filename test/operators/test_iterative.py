"""Operations that iterate until they converge, on the inputs that make that hard."""

import math

import pytest
import torch
from torch.export import Dim

import fxkiln


def hard_matrices(rows, columns, dtype):
    """Plain, zero, of rank 2, with equal values, graded, huge and tiny."""
    torch.manual_seed(0)
    x = torch.randn(rows, columns, dtype=dtype)
    graded = x * torch.logspace(0, -12, columns, dtype=dtype)
    kinds = [
        x,
        0 * x,
        x[:, :2] @ x[:2],
        torch.eye(rows, columns, dtype=dtype),
        x**0,
        graded,
        x * 1e30,
        x * 1e-30,
    ]
    return torch.stack(kinds)


def factorisations(x):
    square = x[:, : min(x.shape[1:]), : min(x.shape[1:])]
    return torch.linalg.svd(x), torch.linalg.eigh(square, "U"), torch.linalg.pinv(x, rtol=1e-3)


def check_factorisations(rows, columns, dtype, target, assert_close):
    batch, tolerance = hard_matrices(rows, columns, dtype), 1e-4 if dtype == torch.float32 else 1e-11
    run = fxkiln.compile(factorisations, (batch[:2],), dynamic_shapes=({0: Dim("b")},), target=target)
    (*singular,), (*eigen,), inverses = run(batch)
    for x, left, values, right, spectrum, vectors, inverse in zip(
        batch, *singular, *eigen, inverses, strict=True
    ):
        wanted, count = factorisations(x[None]), len(values)
        symmetric = x[:count, :count].triu() + x[:count, :count].triu(1).T
        assert_close((values, spectrum), (wanted[0].S[0], wanted[1].eigenvalues[0]), tolerance)
        assert_close(inverse, wanted[2][0], 30 * tolerance)
        assert_close(
            (left[:, :count] * values @ right[:count], vectors * spectrum @ vectors.T),
            (x, symmetric),
            tolerance,
        )
        for basis in (left, right, vectors):
            assert_close(basis @ basis.T, torch.eye(len(basis), dtype=dtype), tolerance)
    with pytest.raises(fxkiln.CallError, match="not finite"):
        run(batch * math.nan)


def test_factorisations(assert_close):
    check_factorisations(9, 5, torch.float32, "cpu", assert_close)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "columns", "dtype"), [(70, 130, torch.float32), (12, 12, torch.float64)])
def test_larger_and_wider_factorisations(rows, columns, dtype, assert_close):
    check_factorisations(rows, columns, dtype, "cpu", assert_close)


@pytest.mark.slow
def test_factorisations_on_gpus(each_gpu, assert_close):
    check_factorisations(4, 6, torch.float32, each_gpu, assert_close)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_series(dtype, assert_close):
    def program(a, x, matrices, line):
        return (
            torch.igamma(a, x),
            torch.igammac(a, x),
            matrices.matrix_exp(),
            torch.special.airy_ai(line.float()),
        )

    torch.manual_seed(0)
    a = torch.tensor(
        [-1, 0, 1e-5, 0.3, 1, 2.9, 3.1, 20, 300, 9e3, 2e4, 1e7, math.inf, math.nan], dtype=dtype
    )[:, None]
    near = a + a.sqrt() * torch.tensor([-3, -0.5, 0, 0.01, 1, 4])
    x = torch.cat([near, a * 0.5, a * 2, a.T.expand(len(a), -1)], 1)
    matrices = torch.randn(5, 6, 6, dtype=dtype) * torch.tensor([0, 1e-3, 0.5, 3, 10]).view(-1, 1, 1)
    given = a, x, matrices, torch.linspace(-30, 12, 301, dtype=dtype)
    got, want = fxkiln.compile(program, given)(*given), program(*(each.double() for each in given))
    for mine, theirs in zip([*got[:2], *got[2], got[3]], [*want[:2], *want[2], want[3]], strict=True):
        assert_close(mine, theirs.to(mine.dtype), 1e-4 if mine.dtype == torch.float32 else 1e-8)
