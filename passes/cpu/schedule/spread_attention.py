"""Fits attention with few queries to a CPU: heads share keys and, if heads are few, keys are split."""

from functools import partial

from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Node
from ...loops.program import Program
from ...schedule.spreading import heads_in_group, in_parts, is_forward, with_shared_keys
from ...step import Decline
from ..backend import CpuBackend
from ..streamed_attention import MOST_QUERIES, is_streamed

_SHORTEST_PART = 256


def spread_attention(program: Program, backend: CpuBackend, log: Log) -> None:
    replace_nodes(program, log, _with_shared_keys)
    replace_nodes(program, log, partial(_in_parts, backend=backend))


def _with_shared_keys(node: Node) -> Replacement | None:
    """With more queries, each head repays its own copy of the keys."""
    if not is_forward(node) or node.m.extent.example > MOST_QUERIES or (heads := heads_in_group(node)) == 1:
        return None
    return with_shared_keys(node, heads)


def _in_parts(node: Node, backend: CpuBackend) -> Replacement | Decline | None:
    if not is_forward(node) or node.at_load or not is_streamed(node, backend.machine):
        return None
    if (most := node.key.extent.example // _SHORTEST_PART) < 2:
        return None
    # An even number, as that of the cores most likely is.
    if (parts := min(backend.parallelism // max(node.batch.extent.example, 1), most) // 2 * 2) < 2:
        return Decline("it has enough heads to keep the device busy")
    return in_parts(node, parts)


PASS = LoopPass("spread-attention", spread_attention, optional=True)
