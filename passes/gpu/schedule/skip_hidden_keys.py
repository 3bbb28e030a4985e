"""Lets attention pass over the tiles of keys that comparisons of positions hide from all of a tile's rows.

A mask that was computed beforehand moves into the kernel, where those comparisons can be seen. A NaN or an
infinity in a key or value that is passed over no longer reaches the result.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ...codegen.backend import Backend
from ...loops.buffer import Buffer
from ...loops.expr import Expr, Rewriter, substitute
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Attention, Map, Node
from ...loops.program import Program
from ...schedule.inline import MOST_BUFFERS, cost
from ...schedule.phases import remove_dead_code
from ...schedule.visibility import compares_keys, visibility
from ...step import Decline

_FEWEST_KEYS = 129
_DEAREST_MASK = 24


def skip_hidden_keys(program: Program, backend: Backend, log: Log) -> None:
    producers = program.producers()
    overwritten = {buffer.overwrites for buffer in producers if buffer.overwrites}

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(node, Attention) or node.skips_hidden:
            return None
        exposed = replace(node, score=_exposed(node.score, node, producers, overwritten))
        is_cheap = (
            cost(exposed.score) <= cost(node.score) + _DEAREST_MASK and len(exposed.reads) <= MOST_BUFFERS
        )
        found = next((each for each in [exposed] * is_cheap + [node] if visibility(each)), None)
        if found is None:
            is_masked = any({node.m, node.key} <= load.variables for load in node.score.loads)
            return Decline("positions alone do not hide any key") if is_masked else None
        if (node.key.extent.static or _FEWEST_KEYS) < _FEWEST_KEYS:
            return Decline("there are too few keys to pass over any")
        return Replacement("hidden keys", [replace(found, skips_hidden=True)])

    replace_nodes(program, log, rule)
    remove_dead_code(program)


def _exposed(
    value: Expr, node: Attention, producers: Mapping[Buffer, Node], overwritten: Collection[Buffer]
) -> Expr:
    """With what computes it in place of each load that is a position, or that compares the key's."""
    replacements = {}
    for found in value.loads:
        source = producers.get(found.buffer)
        if (
            not isinstance(source, Map)
            or not source.is_plain
            or found.variables.isdisjoint((node.m, node.key))
        ):
            continue
        if any(buffer in overwritten for buffer in source.reads):
            continue
        made = substitute(source.stores[0].value, dict(zip(source.variables, found.indices, strict=True)))
        if cost(made) > _DEAREST_MASK:
            continue
        made = _exposed(made, node, producers, overwritten)
        is_position = all(each.variables.isdisjoint((node.m, node.key)) for each in made.loads)
        if is_position or compares_keys(made, node.key):
            replacements[found] = made
    return Rewriter(exprs=replacements)(value)


PASS = LoopPass("skip-hidden-keys", skip_hidden_keys, optional=True)
