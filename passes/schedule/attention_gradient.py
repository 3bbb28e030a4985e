"""(exp(f(q @ k) - shift) * g(a @ b)) @ v -> one node that computes both small products again."""

from ..loops import dtypes
from ..loops.expr import Expr, Rewriter, const, walk
from ..loops.index import Var
from ..loops.nodes import AttentionGradient, Contraction, Dot, Node
from ..step import Decline
from .attention_parts import Fusion, Sources, factor_of, is_matmul, unless_direct, unless_heads_fit

# A kernel holds two heads' operands at once.
_DEEPEST_HEAD = 256


def match_gradient(second: Contraction, sources: Sources) -> Fusion | Decline | None:
    passed: list[Node] = []
    weighted = sources.through_maps(second.lhs, passed)
    powers = [e for e in walk([weighted]) if e.op == "exp" and e.args[0].op == "sub"]
    if len(powers) != 1 or (weight := factor_of(weighted, powers[0])) is None:
        return None
    score, key = powers[0].args[0], second.k[0]
    in_score, in_weight = (
        [found for found in sources.loads_of(each, Contraction) if {second.m, key} <= found.variables]
        for each in (score, weight)
    )
    reads = in_score + in_weight
    firsts = [sources.producers[found.buffer] for found in reads]
    if len(in_score) != 1 or len(in_weight) > 1 or len(set(firsts)) < len(firsts):
        return None
    if not all(
        is_matmul(first) and found.dtype == second.dtype for first, found in zip(firsts, reads, strict=True)
    ):
        return None
    if refusal := unless_direct([score, weight], reads):
        return refusal
    dots: list[Dot] = []
    for found, names in zip(reads, (("dot", "d"), ("other_dot", "e")), strict=False):
        if isinstance(dot := sources.dot(found, second, *names), Decline):
            return dot
        dots.append(dot)
    if refusal := unless_heads_fit([second.n, *(dot.depth for dot in dots)], _DEEPEST_HEAD):
        return refusal

    in_slots = Rewriter(exprs={found: dot.slot for found, dot in zip(reads, dots, strict=True)})
    zero = const(0, second.dtype)
    other = dots[1] if in_weight else Dot(zero, Var("e", 1), zero, zero)
    fused = AttentionGradient(
        *(second.batch, second.m, second.n, second.dtype, second.stores),
        key=key,
        depth=dots[0].depth,
        queries=dots[0].queries,
        keys=dots[0].keys,
        values=second.rhs,
        score=in_slots(score),
        weight=in_slots(weight),
        safe=False,
        other_depth=other.depth,
        other_queries=other.queries,
        other_keys=other.keys,
        weight_dtype=_rounding(second, weighted),
    )
    return Fusion(fused, [*firsts, *passed])


def _rounding(second: Contraction, weighted: Expr) -> str:
    """The half type that the source rounds the whole weight to, if there is one."""
    stored = second.lhs.buffer.dtype if second.lhs.op == "load" else second.operand_dtype
    dtype = weighted.detail if weighted.op == "round_to" else stored
    return dtype if dtypes.is_half(dtype) else ""
