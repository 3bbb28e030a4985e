"""Factorisations and solvers that go column by column, in LAPACK's conventions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import flow
from ..flow import Tensors
from ..registry import rule
from .common import aten
from .contractions import broadcast_shape

# Written out, the steps fuse with each other, and CUDA can record them.
_MOST_UNROLLED = 32


def _rank(a: Tensor) -> Any:
    if a.dim() < 2 or not a.is_floating_point():
        raise RuntimeError("expected floating-point matrices")
    return torch.sym_min(*a.shape[-2:])


def _in_steps(
    count: Any, body: Callable[..., Tensors], *carried: Tensor, backwards: bool = False
) -> list[Tensor]:
    """Replaces `carried` by `body(k, *carried)` for each `k` below `count`."""

    def step(number: Any, given: Tensors) -> Tensors:
        return body(count - 1 - number if backwards else number, *given)

    if not isinstance(count, int) or count > _MOST_UNROLLED:
        return flow.for_loop(count, step, carried)
    results: Tensors = carried
    for number in range(count):
        results = step(number, results)
    return list(results)


def _line(a: Tensor, dim: int, k: Any) -> Tensor:
    return flow.row_of(a, k, dim).unsqueeze(dim)


def _corner(a: Tensor, k: Any) -> Tensor:
    return _line(_line(a, -1, k), -2, k)


def _rows(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-2]).unsqueeze(-1)


def _columns(a: Tensor) -> Tensor:
    return torch.arange(a.shape[-1])


def _identity(a: Tensor, rows: Any, columns: Any) -> Tensor:
    return torch.eye(rows, columns, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)


def _for_each_step(a: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_zeros(*a.shape[:-2], _rank(a), dtype=dtype)


def _with_entry(vectors: Tensor, k: Any, blocks: Tensor) -> Tensor:
    """Each matrix has a vector, and a 1 x 1 block to put in it."""
    return torch.where(_columns(vectors) == k, blocks[..., 0].to(vectors.dtype), vectors)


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


def _swap_rows(a: Tensor, row: Any, other: Tensor) -> Tensor:
    rows = _rows(a)
    return a.gather(
        -2, torch.where(rows == row, other, torch.where(rows == other, row, rows)).expand(a.shape)
    )


@rule(aten.linalg_lu_factor_ex)
def lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = _rows(a), _columns(a)

    def eliminate(k: Any, a: Tensor, pivots: Tensor) -> Tensors:
        sizes = torch.where(rows >= k if pivot else rows == k, _line(a, -1, k).abs(), -1.0)
        largest = sizes.argmax(-2, keepdim=True)
        a = _swap_rows(a, k, largest)
        column, row, head = _line(a, -1, k), _line(a, -2, k), _corner(a, k)
        factors = torch.where(head == 0, column, column / head)
        a = torch.where((rows > k) & (columns >= k), torch.where(columns == k, factors, a - factors * row), a)
        return a, _with_entry(pivots, k, largest + 1)

    a, pivots = _in_steps(_rank(a), eliminate, a, _for_each_step(a, torch.int32))
    return a, pivots, _checked(_first_failure(a.diagonal(0, -2, -1) == 0), "linalg.lu_factor", check_errors)


def _permuted(b: Tensor, pivots: Tensor, inverse: bool = False) -> Tensor:
    def swap(k: Any, order: Tensor) -> Tensors:
        return [_swap_rows(order, k, _line(pivots, -1, k).unsqueeze(-1).long() - 1)]

    (order,) = _in_steps(
        pivots.shape[-1], swap, _rows(b).expand(*pivots.shape[:-1], -1, 1), backwards=inverse
    )
    return b.gather(-2, order.expand(b.shape))


@rule(aten.lu_unpack)
def lu_unpack(lu: Tensor, pivots: Tensor, data: bool, permutation: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows, rank, nothing = lu.shape[-2], _rank(lu), lu.new_zeros(0)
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
    rows = _rows(a)

    def substitute(k: Any, b: Tensor) -> Tensors:
        solved = _line(b, -2, k) if unitriangular else _line(b, -2, k) / _corner(a, k)
        remaining = rows < k if upper else rows > k
        return [torch.where(remaining, b - _line(a, -1, k) * solved, torch.where(rows == k, solved, b))]

    return _in_steps(_rank(a), substitute, _with_batch_of(b, a), backwards=upper)[0]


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
    columns = _columns(a)

    def eliminate(k: Any, a: Tensor, leading: Tensor) -> Tensors:
        head = _corner(a, k)
        column = _line(a, -1, k) / head.sqrt()
        a = torch.where(columns > k, a - column * column.mT, torch.where(columns == k, column, a))
        return a, _with_entry(leading, k, head)

    a, leading = _in_steps(_rank(a), eliminate, a.mT if upper else a, _for_each_step(a, a.dtype))
    info = _checked(_first_failure(~(leading > 0)), "linalg.cholesky", check_errors)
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


def _reflector(a: Tensor, k: Any) -> Tensor:
    rows = _rows(a)
    return torch.where(rows > k, _line(a, -1, k), (rows == k).to(a.dtype))


def _reflected(b: Tensor, reflector: Tensor, tau: Tensor) -> Tensor:
    return b - reflector * (tau * (reflector * b).sum(-2, keepdim=True))


@rule(aten.geqrf.default)
def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = _rows(a), _columns(a)

    def reflect(k: Any, a: Tensor, taus: Tensor) -> Tensors:
        head, tail = _corner(a, k), torch.where(rows > k, _line(a, -1, k), 0.0)
        scale = torch.maximum(head.abs(), tail.abs().amax(-2, keepdim=True))
        already = (tail == 0).all(-2, keepdim=True)
        length = scale * ((head / scale).square() + (tail / scale).square().sum(-2, keepdim=True)).sqrt()
        beta = torch.where(already, head, -length.copysign(head))
        tau = torch.where(already, 0.0, (beta - head) / beta)
        reflector = _reflector(a / torch.where(already, 1.0, head - beta), k)
        column = torch.where(rows > k, reflector, torch.where(rows == k, beta, a))
        a = torch.where(columns > k, _reflected(a, reflector, tau), torch.where(columns == k, column, a))
        return a, _with_entry(taus, k, tau)

    packed, taus = _in_steps(_rank(a), reflect, a, _for_each_step(a, a.dtype))
    return packed, taus


@rule(aten.ormqr)
def ormqr(a: Tensor, tau: Tensor, b: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    if not left:
        return ormqr(a, tau, b.mT, True, not transpose).mT

    def reflect(k: Any, b: Tensor) -> Tensors:
        return [_reflected(b, _reflector(a, k), _line(tau, -1, k).unsqueeze(-1))]

    return _in_steps(torch.sym_min(_rank(a), tau.shape[-1]), reflect, b, backwards=not transpose)[0]


rule(aten.linalg_householder_product)(lambda a, tau: ormqr(a, tau, _identity(a, *a.shape[-2:])))


@rule(aten.linalg_qr.default)
def qr(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, tau = geqrf(a)
    width = a.shape[-2] if mode == "complete" else tau.shape[-1]
    q = a.new_zeros(0) if mode == "r" else ormqr(packed, tau, _identity(a, a.shape[-2], width))
    return q, packed[..., :width, :].triu()
