"""LU, Cholesky and QR, which are loops when a matrix is large or of a dynamic size."""

import pytest
import torch
from torch import linalg, randn
from torch.export import Dim

import fxkiln


def solutions(a, b):
    positive = a @ a.mT + 10 * torch.eye(a.shape[-1])
    return linalg.solve(a, b), linalg.slogdet(a), linalg.cholesky(positive), linalg.qr(b), linalg.lu(b.mT)


def operands(size, columns):
    """Far from singular, but in need of pivots."""
    return 1.2 * linalg.qr(randn(2, size, size)).Q.contiguous(), randn(2, size, columns)


def test_matrices_too_large_to_unroll(each_target, matches_eager):
    matches_eager(solutions, *operands(37, 35), target=each_target)


@pytest.mark.slow
def test_matrices_of_any_size(matches_eager):
    size, calls = Dim("size"), [operands(9, 4), operands(1, 1), operands(70, 90)]
    sizes = {1: size, 2: size}, {1: size, 2: Dim("columns")}
    matches_eager(solutions, *calls[0], also=calls[1:], dynamic_shapes=sizes)


def test_a_late_failure_is_found():
    a = torch.eye(50)
    a[41, 41] = 0
    run = fxkiln.compile(lambda a: (linalg.cholesky_ex(a).info, linalg.lu_factor_ex(a).info), (a,))
    assert [int(info) for info in run(a)] == [42, 42]
    with pytest.raises(fxkiln.CallError, match="singular"):
        fxkiln.compile(linalg.inv, (a,))(a)
