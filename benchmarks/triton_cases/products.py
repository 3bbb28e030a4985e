"""A product of two matrices of 4096 by 4096. Triton has the tile that its tutorial tries first."""

import torch
import triton
import triton.language as tl

from .harness import Case, Peer

_SIZE, _PROCESSORS = 4096, 132
_TILE = {"SIZE": _SIZE, "ROWS": 128, "COLUMNS": 256, "DEPTH": 64}
_TILES = _SIZE // 128 * _SIZE // 256


@triton.jit
def _corner(number, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """In bands of eight rows of tiles."""
    in_band = 8 * (SIZE // COLUMNS)
    return (number // in_band * 8 + number % 8) * ROWS, number % in_band // 8 * COLUMNS


@triton.jit
def by_pointers(
    a, b, out, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    row, column = _corner(tl.program_id(0), SIZE, ROWS, COLUMNS)
    m, n, k = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    left, right = a + m[:, None] * SIZE + k[None, :], b + k[:, None] * SIZE + n[None, :]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(SIZE // DEPTH):
        sums = tl.dot(tl.load(left), tl.load(right), sums)
        left += DEPTH
        right += DEPTH * SIZE
    tl.store(out + m[:, None] * SIZE + n[None, :], sums.to(tl.float16))


@triton.jit
def by_tma(a, b, out, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    left = tl.make_tensor_descriptor(a, [SIZE, SIZE], [SIZE, 1], [ROWS, DEPTH])
    right = tl.make_tensor_descriptor(b, [SIZE, SIZE], [SIZE, 1], [DEPTH, COLUMNS])
    result = tl.make_tensor_descriptor(out, [SIZE, SIZE], [SIZE, 1], [ROWS, COLUMNS])
    for number in range(tl.program_id(0), SIZE // ROWS * (SIZE // COLUMNS), tl.num_programs(0)):
        row, column = _corner(number, SIZE, ROWS, COLUMNS)
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first in range(0, SIZE, DEPTH):
            sums = tl.dot(left.load([row, first]), right.load([first, column]), sums)
        result.store([row, column], sums.to(tl.float16))


def _peers(arch: int) -> list[Peer]:
    peers = [Peer("pointers", by_pointers, _TILE, (_TILES, 1), warps=8, stages=3)]
    return peers + [Peer("persistent TMA", by_tma, _TILE, (_PROCESSORS, 1), warps=8, stages=3)] * (arch == 90)


CASES = {"product": Case(torch.mm, [(_SIZE, _SIZE)] * 2, _peers, blocks=2)}
