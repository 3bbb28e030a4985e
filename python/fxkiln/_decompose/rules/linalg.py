"""Factorisations and solvers for small matrices, unrolled column by column, in LAPACK's conventions."""

from typing import Any

import torch
from torch import Tensor

from ..registry import Refusal, rule
from .common import aten
from .contractions import broadcast_shape

_LARGEST = 32


def _steps(a: Tensor) -> range:
    if a.dim() < 2 or not a.is_floating_point():
        raise RuntimeError("expected floating-point matrices")
    count = int(min(a.shape[-2:]))
    if count > _LARGEST:
        raise Refusal(f"it is unrolled, for matrices of up to {_LARGEST} rows or columns")
    return range(count)


def _rows(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-2]).unsqueeze(-1)


def _columns(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-1])


def _identity(a: Tensor, rows: Any, columns: Any) -> Tensor:
    return torch.eye(rows, columns, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)


def _stacked(parts: list[Tensor], a: Tensor, dtype: torch.dtype) -> Tensor:
    """A vector per matrix, from 1 x 1 blocks."""
    return torch.cat(parts, -1)[..., 0, :].to(dtype) if parts else a.new_zeros(*a.shape[:-2], 0, dtype=dtype)


def _first_failure(failed: Tensor) -> Tensor:
    """LAPACK's `info`: the first failing step, counted from 1, or 0."""
    count = (failed.cumsum(-1) == 0).sum(-1)
    return torch.where(count == failed.shape[-1], 0, count + 1).int()


@rule(aten._linalg_check_errors)
def check_errors(info: Tensor, name: str, *, is_matrix: bool = True) -> None:
    fault = "not positive-definite" if "cholesky" in name else "singular"
    aten._assert_async((info == 0).all(), f"{name}: a matrix is {fault}")


def _checked(info: Tensor, name: str, check: bool) -> Tensor:
    if check:
        check_errors(info, name)
    return info


def _swap_rows(a: Tensor, row: int, other: Tensor) -> Tensor:
    rows = _rows(a)
    return a.gather(
        -2, torch.where(rows == row, other, torch.where(rows == other, row, rows)).expand(a.shape)
    )


@rule(aten.linalg_lu_factor_ex)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns, pivots = _rows(a), _columns(a), []
    for k in _steps(a):
        pivots.append(a[..., k : None if pivot else k + 1, k : k + 1].abs().argmax(-2, keepdim=True) + k)
        a = _swap_rows(a, k, pivots[-1])
        column, row = a[..., k : k + 1], a[..., k : k + 1, :]
        factors = torch.where(row[..., k : k + 1] == 0, column, column / row[..., k : k + 1])
        a = torch.where((rows > k) & (columns >= k), torch.where(columns == k, factors, a - factors * row), a)
    info = _checked(_first_failure(a.diagonal(0, -2, -1) == 0), "linalg.lu_factor", check_errors)
    return a, _stacked(pivots, a, torch.int32) + 1, info


def _permuted(b: Tensor, pivots: Tensor, inverse: bool = False) -> Tensor:
    order = range(int(pivots.shape[-1]))
    for k in reversed(order) if inverse else order:
        b = _swap_rows(b, k, pivots[..., k, None, None].long() - 1)
    return b


@rule(aten.lu_unpack)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool, permutation: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, rank, nothing = lu.shape[-2], len(_steps(lu)), lu.new_zeros(0)
    matrix = _permuted(_identity(lu, rows, rows), pivots, inverse=True) if permutation else nothing
    if not data:
        return matrix, nothing, nothing
    return matrix, lu[..., :rank].tril(-1) + _identity(lu, rows, rank), lu[..., :rank, :].triu()


@rule(aten.linalg_lu)
def lu(a: Tensor, *, pivot: bool) -> Any:
    return lu_unpack(*lu_factor(a, pivot=pivot)[:2], True, pivot)


def _with_batch_of(b: Tensor, a: Tensor) -> Tensor:
    return b.expand(*broadcast_shape(a.shape[:-2], b.shape[:-2]), -1, -1)


@rule(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    b, rows = _with_batch_of(b, a), _rows(a)
    for k in reversed(_steps(a)) if upper else _steps(a):
        solved = (
            b[..., k : k + 1, :] if unitriangular else b[..., k : k + 1, :] / a[..., k : k + 1, k : k + 1]
        )
        remaining = rows < k if upper else rows > k
        b = torch.where(remaining, b - a[..., k : k + 1] * solved, torch.where(rows == k, solved, b))
    return b


@rule(aten.triangular_solve.default)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> tuple[Tensor, Tensor]:
    solution = solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit)
    return solution, _with_batch_of(a, b)


@rule(aten.linalg_lu_solve)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return lu_solve(lu, pivots, b.mT, adjoint=not adjoint).mT
    if adjoint:
        b = solve_triangular(lu.mT, solve_triangular(lu.mT, b, upper=False), upper=True, unitriangular=True)
        return _permuted(b, pivots, inverse=True)
    b = solve_triangular(lu, _permuted(_with_batch_of(b, lu), pivots), upper=False, unitriangular=True)
    return solve_triangular(lu, b, upper=True)


@rule(aten._linalg_solve_ex.default)
def solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    factors, pivots, info = lu_factor(a)
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    solution = lu_solve(factors, pivots, b.unsqueeze(-1) if vectors else b, left=left)
    return (
        solution.squeeze(-1) if vectors else solution,
        factors,
        pivots,
        _checked(info, "linalg.solve", check_errors),
    )


@rule(aten.linalg_inv_ex.default)
def inverse(a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    factors, pivots, info = lu_factor(a)
    return lu_solve(factors, pivots, _identity(a, *a.shape[-2:])), _checked(info, "linalg.inv", check_errors)


def _signed_diagonal(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, _ = lu_factor(a)
    diagonal = factors.diagonal(0, -2, -1)
    return torch.where(pivots == _columns(a) + 1, diagonal, -diagonal), factors, pivots


@rule(aten._linalg_det.default)
def determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factorisation = _signed_diagonal(a)
    return diagonal.prod(-1), *factorisation


@rule(aten._linalg_slogdet.default)
def log_determinant(a: Tensor) -> tuple[Tensor, ...]:
    diagonal, *factorisation = _signed_diagonal(a)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), *factorisation


@rule(aten.linalg_cholesky_ex.default)
def cholesky(a: Tensor, *, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    a, columns, leading = a.mT if upper else a, _columns(a), []
    for k in _steps(a):
        leading.append(a[..., k : k + 1, k : k + 1])
        column = a[..., k : k + 1] / leading[-1].sqrt()
        a = torch.where(columns > k, a - column * column.mT, torch.where(columns == k, column, a))
    info = _checked(_first_failure(~(_stacked(leading, a, a.dtype) > 0)), "linalg.cholesky", check_errors)
    return a.tril().mT if upper else a.tril(), info


if hasattr(aten, "cholesky"):  # PyTorch 2.14 has dropped it.
    rule(aten.cholesky)(lambda a, upper: cholesky(a, upper=upper, check_errors=True)[0])


@rule(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return solve_triangular(lower.mT, solve_triangular(lower, b, upper=False), upper=True)


@rule(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    check_errors(_first_failure(factor.diagonal(0, -2, -1) == 0), "inverse")
    return cholesky_solve(_identity(factor, *factor.shape[-2:]), factor, upper)


def _reflector(a: Tensor, k: int) -> Tensor:
    rows = _rows(a)
    return torch.where(rows > k, a[..., k : k + 1], (rows == k).to(a.dtype))


def _reflected(b: Tensor, reflector: Tensor, tau: Tensor) -> Tensor:
    return b - reflector * (tau * (reflector * b).sum(-2, keepdim=True))


@rule(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns, taus = _rows(a), _columns(a), []
    for k in _steps(a):
        head, tail = a[..., k : k + 1, k : k + 1], a[..., k + 1 :, k : k + 1]
        scale = a[..., k:, k : k + 1].abs().amax(-2, keepdim=True)
        already = (tail == 0).all(-2, keepdim=True)
        length = scale * ((head / scale).square() + (tail / scale).square().sum(-2, keepdim=True)).sqrt()
        beta = torch.where(already, head, -length.copysign(head))
        taus.append(torch.where(already, 0.0, (beta - head) / beta))
        reflector = _reflector(a / torch.where(already, 1.0, head - beta), k)
        column = torch.where(rows > k, reflector, torch.where(rows == k, beta, a))
        a = torch.where(columns > k, _reflected(a, reflector, taus[-1]), torch.where(columns == k, column, a))
    return a, _stacked(taus, a, a.dtype)


@rule(aten.ormqr)
def ormqr(a: Tensor, tau: Tensor, b: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return ormqr(a, tau, b.mT, True, not transpose).mT
    order = _steps(a)[: int(tau.shape[-1])]
    for k in order if transpose else reversed(order):
        b = _reflected(b, _reflector(a, k), tau[..., k, None, None])
    return b


rule(aten.linalg_householder_product)(lambda a, tau: ormqr(a, tau, _identity(a, *a.shape[-2:])))


@rule(aten.linalg_qr.default)
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, tau = geqrf(a)
    width = a.shape[-2] if mode == "complete" else tau.shape[-1]
    q = a.new_zeros(0) if mode == "r" else ormqr(packed, tau, _identity(a, a.shape[-2], width))
    return q, packed[..., :width, :].triu()
