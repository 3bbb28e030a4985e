"""Finds the parts of attention, forward or backward, among the nodes that store its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..loops.expr import Expr, Rewriter, const, slot, substitute, walk
from ..loops.index import Var
from ..loops.nodes import Attention, Contraction, Dot, Map, Node, Softmax
from ..loops.program import Program
from ..step import Decline

# How many stored elementwise steps may lie between two products.
_LONGEST_CHAIN = 5


@dataclass
class Fusion:
    """`node` takes the place of the last product, and the nodes `passed` are then needed no more."""

    node: Attention
    passed: list[Node]
    # Reductions of the scores, and what gives each from the node's own stores.
    restated: dict[Node, Node] = field(default_factory=dict)


def is_matmul(node: Node | None) -> bool:
    return isinstance(node, Contraction) and len(node.k) == 1 and not node.at_load and node.starts is None


class Sources:
    def __init__(self, program: Program) -> None:
        self.producers, self.readers = program.producers(), program.readers()

    def loads_of(self, value: Expr, kind: type[Node]) -> list[Expr]:
        return [found for found in value.loads if isinstance(self.producers.get(found.buffer), kind)]

    def _made(self, found: Expr) -> Expr | None:
        source = self.producers.get(found.buffer)
        if not isinstance(source, Map) or not source.is_plain:
            return None
        return substitute(source.stores[0].value, dict(zip(source.variables, found.indices, strict=True)))

    def through_maps(self, value: Expr, passed: list[Node], steps: int = _LONGEST_CHAIN) -> Expr:
        """Without the elementwise nodes that lead to it from a product or a softmax, which join `passed`."""
        replacements = {}
        for found in value.loads if steps else ():
            if found.buffer.is_constant or (made := self._made(found)) is None:
                continue
            before: list[Node] = []
            made = self.through_maps(made, before, steps - 1)
            sources = self.loads_of(made, Contraction) + self.loads_of(made, Softmax)
            if any(source.buffer.numel == found.buffer.numel for source in sources):
                replacements[found] = made
                passed += [*before, self.producers[found.buffer]]
        return Rewriter(exprs=replacements)(value)

    def recomputed(self, value: Expr, node: Attention, steps: int = _LONGEST_CHAIN) -> Expr:
        """Without each tensor as large as the scores that is made of smaller ones, as dropout's mask is."""

        def is_large(found: Expr) -> bool:
            return {node.m, node.key} <= found.variables

        replacements = {}
        for found in filter(is_large, value.loads if steps else ()):
            made = self._made(found)
            if made is not None and not any(
                map(is_large, (made := self.recomputed(made, node, steps - 1)).loads)
            ):
                replacements[found] = made
        return Rewriter(exprs=replacements)(value)

    def dot(self, found: Expr, second: Contraction, name: str, depth_name: str) -> Dot | Decline:
        """The product that `found` reads, in the loops of the product that it leads to."""
        first = self.producers[found.buffer]
        assert isinstance(first, Contraction)
        depth = Var(depth_name, first.k[0].extent)
        axes = (first.batch, first.m, first.n)[3 - len(found.indices) :]
        onto = Rewriter(dict(zip(axes, found.indices, strict=True)) | {first.k[0]: depth.index})
        for queries, keys in ((onto(first.lhs), onto(first.rhs)), (onto(first.rhs), onto(first.lhs))):
            if second.k[0] not in queries.variables and second.m not in keys.variables:
                return Dot(slot(name, first.dtype), depth, queries, keys)
        return Decline("the scores are rearranged between the two products")


def factor_of(value: Expr, term: Expr) -> Expr | None:
    """w such that value = w * term. A choice between the term and zero is none: it also removes a NaN."""
    if value is term:
        return const(1, term.dtype)
    holding = [term in walk([arg]) for arg in value.args]
    if holding.count(True) != 1 or (inner := factor_of(value.args[holding.index(True)], term)) is None:
        return None
    if value.op == "round_to":
        return inner
    if value.op == "mul":
        return inner * value.args[holding.index(False)]
    if value.op == "div" and holding[0]:
        return inner / value.args[1]
    return None


def unless_direct(values: Sequence[Expr], dots: Sequence[Expr]) -> Decline | None:
    if any(e.op == "guarded" and not set(dots).isdisjoint(e.loads) for e in walk(values)):
        return Decline("the scores are padded or concatenated")
    return None


def unless_heads_fit(loops: Sequence[Var], most: int) -> Decline | None:
    if not all(0 < (loop.extent.static or 0) <= most for loop in loops):
        return Decline(f"a head's size is dynamic or above {most}")
    return None
