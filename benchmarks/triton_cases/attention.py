"""Attention of 16 heads over 1,024 tokens.

Triton's kernel folds the scale into a base-2 exponential, stops at the diagonal, and masks only the tiles
that this crosses. It is tried with each of the tiles that are usual for the device.
"""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .harness import Case, Peer

_HEADS, _TOKENS, _ROWS = 16, 1024, 128
# Keys in a tile, and warps.
_TILES = {80: ((64, 4), (64, 8), (128, 8)), 90: ((64, 8), (128, 8))}


@triton.jit
def _tile(source, first, COUNT: tl.constexpr, HEAD: tl.constexpr, TMA: tl.constexpr):
    if TMA:
        return source.load([first, 0])
    else:
        return tl.load(source + (first + tl.arange(0, COUNT))[:, None] * HEAD + tl.arange(0, HEAD)[None, :])


@triton.jit
def _absorb(dots, values, peak, total, sums, FACTOR: tl.constexpr):
    higher = tl.maximum(peak, tl.max(dots, 1) * FACTOR)
    weights, fade = tl.exp2(dots * FACTOR - higher[:, None]), tl.exp2(peak - higher)
    sums = tl.dot(weights.to(tl.float16), values, sums * fade[:, None])
    return higher, total * fade + tl.sum(weights, 1), sums


@triton.jit
def attend(
    q,
    k,
    v,
    out,
    TOKENS: tl.constexpr,
    HEAD: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    FACTOR: tl.constexpr,
    CAUSAL: tl.constexpr,
    TMA: tl.constexpr,
):
    start, row = tl.program_id(1) * TOKENS * HEAD, tl.program_id(0) * ROWS
    q, k, v, out = q + start, k + start, v + start, out + start
    if TMA:
        q = tl.make_tensor_descriptor(q, [TOKENS, HEAD], [HEAD, 1], [ROWS, HEAD])
        k = tl.make_tensor_descriptor(k, [TOKENS, HEAD], [HEAD, 1], [KEYS, HEAD])
        v = tl.make_tensor_descriptor(v, [TOKENS, HEAD], [HEAD, 1], [KEYS, HEAD])
    queries, rows = _tile(q, row, ROWS, HEAD, TMA), row + tl.arange(0, ROWS)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, HEAD), tl.float32)
    for key in range(0, row if CAUSAL else TOKENS, KEYS):
        dots = tl.dot(queries, _tile(k, key, KEYS, HEAD, TMA).T)
        peak, total, sums = _absorb(dots, _tile(v, key, KEYS, HEAD, TMA), peak, total, sums, FACTOR)
    if CAUSAL:
        for key in range(row, row + ROWS, KEYS):
            dots = tl.dot(queries, _tile(k, key, KEYS, HEAD, TMA).T)
            dots = tl.where(key + tl.arange(0, KEYS)[None, :] <= rows[:, None], dots, -float("inf"))
            peak, total, sums = _absorb(dots, _tile(v, key, KEYS, HEAD, TMA), peak, total, sums, FACTOR)
    results = (sums * (1 / total)[:, None]).to(tl.float16)
    if TMA:
        tl.make_tensor_descriptor(out, [TOKENS, HEAD], [HEAD, 1], [ROWS, HEAD]).store([row, 0], results)
    else:
        tl.store(out + rows[:, None] * HEAD + tl.arange(0, HEAD)[None, :], results)


def _peers(head: int, causal: bool, arch: int) -> list[Peer]:
    fixed = {"TOKENS": _TOKENS, "HEAD": head, "ROWS": _ROWS, "FACTOR": math.log2(math.e) / head**0.5}
    return [
        Peer(
            f"{keys}, {warps} warps" + ", TMA" * tma,
            attend,
            fixed | {"KEYS": keys, "CAUSAL": causal, "TMA": tma},
            (_TOKENS // _ROWS, _HEADS),
            warps=warps,
            stages=2,
        )
        for keys, warps in _TILES[arch]
        for tma in {False, arch == 90}
    ]


def _case(head: int, causal: bool) -> Case:
    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=causal)

    # The blocks that run are those of one head.
    return Case(attention, [(1, _HEADS, _TOKENS, head)] * 3, partial(_peers, head, causal), _TOKENS // _ROWS)


CASES = {
    f"attention_{head}" + "_causal" * causal: _case(head, causal)
    for head in (64, 128)
    for causal in (False, True)
}
