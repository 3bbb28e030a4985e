"""Eigenvalues of symmetric matrices and singular values, by Jacobi's rotations, and the matrix exponential.

Each round turns disjoint pairs of rows at once, so the work is elementwise. Rounds and sweeps are loops.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import flow
from ..registry import rule
from .common import aten, pad_dim

# Convergence is quadratic, and takes about ten.
_MOST_SWEEPS = 60
_TAYLOR_BLOCKS, _TAYLOR_POWERS = 5, 4


def _checked_size(a: Tensor, name: str, is_square: bool) -> tuple[int, int]:
    if (
        a.dim() < 2
        or a.dtype not in (torch.float32, torch.float64)
        or (is_square and a.shape[-1] != a.shape[-2])
    ):
        raise RuntimeError(f"{name} needs {'square ' * is_square}matrices of float32 or float64")
    return int(a.shape[-2]), int(a.shape[-1])


def _identity(a: Tensor, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns, dtype=a.dtype).expand(*a.shape[:-2], -1, -1)


def _normalised(a: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """With a largest element of 1, so that no square overflows; and that element, for each matrix."""
    aten._assert_async(a.isfinite().all(), f"{name}: a matrix has values that are not finite")
    scale = a.abs().amax((-2, -1), keepdim=True)
    scale = torch.where(scale == 0, 1.0, scale)
    return a / scale, scale[..., 0]


def _rotation(first: Tensor, second: Tensor, between: Tensor, is_needed: Tensor) -> tuple[Tensor, Tensor]:
    """The sine and the half angle's tangent that make [[first, between], [between, second]] diagonal."""
    gap = second - first
    tangent = 2 * between / (gap + (gap * gap + 4 * between * between).sqrt().copysign(gap))
    tangent = torch.where(is_needed, tangent, 0.0)
    cosine = 1 / (1 + tangent * tangent).sqrt()
    return (tangent * cosine).unsqueeze(-1), (tangent * cosine / (1 + cosine)).unsqueeze(-1)


def _rotated(rows: Tensor, sine: Tensor, half: Tensor) -> Tensor:
    """Each row of the upper half with its partner in the lower. In this form small angles keep lengths."""
    x, y = rows.chunk(2, -2)
    return torch.cat([x - sine * (y + half * x), y + sine * (x - half * y)], -2)


def _moved(rows: Tensor) -> Tensor:
    """As the players of a round robin move, so one round fewer than there are rows brings them back."""
    count, half = rows.shape[-2], rows.shape[-2] // 2
    order = [0, half, *range(1, half - 1), *range(half + 1, count), half - 1] if half > 1 else [0, 1]
    return rows.index_select(-2, torch.tensor(order))


def _swept(
    one_round: Callable[..., tuple[Sequence[Tensor], Tensor]], matrices: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Repeats `one_round`, which also says which pairs it turned, until a whole sweep turns none."""

    def step(_: Any, given: Sequence[Tensor]) -> list[Tensor]:
        after, turned = one_round(*given[1:])
        return [given[0] | turned.any(), *after]

    def sweep(given: Sequence[Tensor]) -> list[Tensor]:
        rounds = matrices[0].shape[-2] - 1
        return [given[0] + 1, *flow.for_loop(rounds, step, [torch.tensor(False), *given[2:]])]

    start = [torch.tensor(0), torch.tensor(True), *matrices]
    return flow.while_loop(lambda given: given[1] & (given[0] < _MOST_SWEEPS), sweep, start)[2:]


def _sorted(values: Tensor, descending: bool, *rows: Tensor) -> tuple[Tensor, ...]:
    values, order = values.sort(stable=True, descending=descending)
    return values, *(each.gather(-2, order.unsqueeze(-1).expand(each.shape)) for each in rows)


@rule(aten._linalg_eigh.default)
def eigh(a: Tensor, triangle: str, with_vectors: bool) -> tuple[Tensor, Tensor]:
    size, _ = _checked_size(a, "linalg.eigh", True)
    if size == 0:
        return a.new_zeros(a.shape[:-1]), a.new_zeros(a.shape if with_vectors else 0)
    lower = (a if triangle.upper() == "L" else a.mT).tril()
    a, scale = _normalised(lower + lower.tril(-1).mT, "linalg.eigh")
    # A row and a column of zeros give the last row a partner, and are never turned.
    half, small = (size + 1) // 2, torch.finfo(a.dtype).eps / 4
    a = pad_dim(pad_dim(a, -1, 0, size % 2), -2, 0, size % 2)
    places = torch.arange(2 * half)

    def one_round(a: Tensor, *vectors: Tensor) -> tuple[list[Tensor], Tensor]:
        first, second = a.diagonal(0, -2, -1).chunk(2, -1)
        between = a.diagonal(half, -2, -1)
        is_needed = between.abs() > small * (first * second).abs().sqrt().clamp(min=small)
        angle = _rotation(first, second, between, is_needed)
        rotated = _rotated(_rotated(a, *angle).mT, *angle)
        # What should cancel exactly would otherwise stay as noise, to be turned again at every sweep.
        rotated = torch.where((places - places.unsqueeze(-1)).abs() == half, 0.0, rotated)
        moved = _moved(_moved(rotated).mT)
        return [moved, *(_moved(_rotated(each, *angle)) for each in vectors)], is_needed

    a, *vectors = _swept(one_round, [a, *[_identity(a, 2 * half, size)] * with_vectors])
    values, *vectors = _sorted(a.diagonal(0, -2, -1)[..., :size], False, *(v[..., :size, :] for v in vectors))
    return values * scale, vectors[0].mT if with_vectors else a.new_zeros(0)


def _orthonormal(rows: Tensor, count: int) -> Tensor:
    """`count` orthonormal rows. The first have the directions of the orthogonal `rows` that have any."""
    places, numbers = torch.arange(rows.shape[-1]), torch.arange(rows.shape[-2]).unsqueeze(-1)

    def reflected(x: Tensor, normal: Tensor) -> Tensor:
        return x - normal * (x * normal).sum(-1, keepdim=True)

    def eliminate(k: Any, given: Sequence[Tensor]) -> list[Tensor]:
        rest, normals, signs = given
        row = torch.where(places >= k, flow.row_of(rest.movedim(-2, 0), k), 0.0).unsqueeze(-2)
        head = torch.where(places == k, row, 0.0).sum(-1, keepdim=True)
        length = row.square().sum(-1, keepdim=True).sqrt().copysign(head)
        half_square = length * (length + head)
        normal = torch.where(
            half_square > 0, torch.where(places == k, row + length, row) / half_square.sqrt(), 0.0
        )
        sign = torch.where(length > 0, -1.0, 1.0).to(rest.dtype)
        return [
            reflected(rest, normal),
            torch.where(numbers == k, normal, normals),
            torch.where(numbers == k, sign, signs),
        ]

    def restore(k: Any, given: Sequence[Tensor]) -> list[Tensor]:
        return [reflected(given[0], flow.row_of(normals.flip(-2).movedim(-2, 0), k).unsqueeze(-2))]

    start = [rows, torch.zeros_like(rows), torch.ones_like(rows[..., :1])]
    _, normals, signs = flow.for_loop(rows.shape[-2], eliminate, start)
    basis = _identity(rows, count, rows.shape[-1]) * pad_dim(signs, -2, 0, count - rows.shape[-2], 1)
    return flow.for_loop(rows.shape[-2], restore, [basis])[0]


def _orthogonalised(a: Tensor, with_vectors: bool) -> tuple[Tensor, ...]:
    """For a wide `a`: its singular values, the right vectors times those, and the left ones, as rows."""
    count, eps = a.shape[-2], torch.finfo(a.dtype).eps

    def one_round(rows: Tensor, *vectors: Tensor) -> tuple[list[Tensor], Tensor]:
        x, y = rows.chunk(2, -2)
        first, second, between = (x * x).sum(-1), (y * y).sum(-1), (x * y).sum(-1)
        # A row that should be zero only shrinks, and never becomes orthogonal.
        is_needed = between.abs() > 2 * eps * (first * second).sqrt()
        is_needed &= torch.minimum(first, second) > (eps / 16) ** 2
        angle = _rotation(first, second, between, is_needed)
        return [_moved(_rotated(each, *angle)) for each in (rows, *vectors)], is_needed

    start = [pad_dim(a, -2, 0, count % 2), *[_identity(a, count + count % 2, count)] * with_vectors]
    rows = [each[..., :count, :] for each in _swept(one_round, start)]
    return _sorted(rows[0].square().sum(-1).sqrt(), True, *rows)


@rule(aten._linalg_svd.default)
def svd(a: Tensor, is_full: bool, with_vectors: bool, *, driver: Any) -> tuple[Tensor, Tensor, Tensor]:
    height, width = _checked_size(a, "linalg.svd", False)
    if height > width:
        right, values, left = svd(a.mT, is_full, with_vectors, driver=driver)
        return (left.mT, values, right.mT) if with_vectors else (left, values, right)
    count = width if is_full else height
    if height == 0:
        values, left, right = a.new_zeros(a.shape[:-1]), _identity(a, 0, 0), _identity(a, count, width)
    else:
        a, scale = _normalised(a, "linalg.svd")
        values, rows, *vectors = _orthogonalised(a, with_vectors)
        if with_vectors:
            left, right = vectors[0].mT, _orthonormal(rows, count)
        values = values * scale
    return (left, values, right) if with_vectors else (a.new_zeros(0), values, a.new_zeros(0))


@rule(aten.linalg_pinv.atol_rtol_tensor)
def pseudoinverse(a: Tensor, *, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Tensor:
    if 0 in _checked_size(a, "linalg.pinv", hermitian):
        return a.mT.clone()
    if hermitian:
        values, left = eigh(a, "L", True)
        right = left.mT
    else:
        left, values, right = svd(a, False, True, driver=None)
    atol = a.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = torch.where(atol > 0, 0.0, a.new_full((), torch.finfo(a.dtype).eps * max(a.shape[-2:])))
    least = torch.maximum(atol.unsqueeze(-1), rtol.unsqueeze(-1) * values.abs().amax(-1, keepdim=True))
    return (right.mT * torch.where(values.abs() > least, 1 / values, 0.0).unsqueeze(-2)) @ left.mT


@rule(aten.linalg_matrix_exp)
def matrix_exp(a: Tensor) -> Tensor:
    """Taylor's series of a / 2**halvings, squared that many times."""
    if a.dtype in (torch.float16, torch.bfloat16):
        return matrix_exp(a.float()).to(a.dtype)
    size, _ = _checked_size(a, "linalg.matrix_exp", True)
    if size < 2:
        return a.exp()
    # Up to this norm, the terms that are left out are below the rounding error.
    reach = 3.0 if a.dtype == torch.float32 else 1.0
    norm = a.abs().sum(-2, keepdim=True).amax(-1, keepdim=True)
    halvings = torch.where(norm.isfinite(), (norm / reach).log2().ceil().clamp(min=0), 0.0)
    powers = [_identity(a, size, size), a * torch.where(norm.isfinite(), (-halvings).exp2(), math.nan)]
    while len(powers) <= _TAYLOR_POWERS:
        powers.append(powers[-1] @ powers[1])
    total: Any = None
    for first in reversed(range(0, _TAYLOR_BLOCKS * _TAYLOR_POWERS, _TAYLOR_POWERS)):
        block = sum(power * (1 / math.factorial(first + n)) for n, power in enumerate(powers[:-1]))
        total = block if total is None else block + total @ powers[-1]

    def square(given: Sequence[Tensor]) -> list[Tensor]:
        return [torch.where(given[1] > 0, given[0] @ given[0], given[0]), given[1] - 1]

    return flow.while_loop(lambda given: (given[1] > 0).any(), square, [total, halvings])[0]
