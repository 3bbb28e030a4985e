"""Fits attention with few queries to a GPU: heads share keys and, if workgroups are few, keys are split."""

import math
from functools import partial

from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Node
from ...loops.program import Program
from ...schedule.spreading import heads_in_group, in_parts, is_forward, with_shared_keys
from ...step import Decline
from ..backend import GpuBackend

_TILE_ROWS = 64
_SHORTEST_PART = 256
_MOST_PARTS = 32


def spread_attention(program: Program, backend: GpuBackend, log: Log) -> None:
    replace_nodes(program, log, _with_shared_keys)
    replace_nodes(program, log, partial(_in_parts, workgroups=backend.parallelism))


def _with_shared_keys(node: Node) -> Replacement | Decline | None:
    if not is_forward(node):
        return None
    if (heads := heads_in_group(node)) == 1:
        return None
    if node.m.extent.example >= 2 * _TILE_ROWS:
        return Decline("each head fills its tiles with rows of its own")
    return with_shared_keys(node, heads)


def _in_parts(node: Node, workgroups: int) -> Replacement | Decline | None:
    if not is_forward(node) or node.at_load:
        return None
    busy = node.batch.extent.example * math.ceil(node.m.extent.example / _TILE_ROWS)
    most = min(node.key.extent.example // _SHORTEST_PART, _MOST_PARTS)
    if most < 2 or node.m.extent.example > _TILE_ROWS:
        return None
    if (parts := min(workgroups // max(busy, 1), most)) < 2:
        return Decline("it has enough heads to keep the device busy")
    return in_parts(node, parts)


PASS = LoopPass("spread-attention", spread_attention, optional=True)
