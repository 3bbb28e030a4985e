"""softmax(f(q @ k)) @ v -> one node that never stores the scores, and likewise each of its three gradients.

`f` is any elementwise expression: scales, biases and masks. The probabilities are not rounded to a
half type on their way to the second product.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, invert, volume
from ..loops.expr import Expr, Rewriter, apply, load, select, substitute
from ..loops.functions import is_nan
from ..loops.index import Index, Var, flatten
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Attention, AttentionGradient, Contraction, Map, Node, Reduce, Softmax, Store
from ..loops.program import Program
from ..step import Decline
from .attention_gradient import match_gradient
from .attention_parts import Fusion, Sources, factor_of, is_matmul, unless_direct, unless_heads_fit
from .inline import MOST_BUFFERS
from .phases import remove_dead_code
from .visibility import visibility

# A head must fit in a kernel's private memory.
_DEEPEST_HEAD = 512
# A CPU reads scores back sooner than it computes them again, unless it can pass over many. So it stores up to
# this many for a head; beyond that, memory matters more.
_MOST_STORED, _MOST_STORED_IF_MASKED = 1024 * 1024, 384 * 384


def fuse_attention(program: Program, backend: Backend, log: Log) -> None:
    sources = Sources(program)
    outcomes: dict[Node, Fusion | Decline] = {}
    places = {node: place for place, node in enumerate(program.nodes)}
    for node in program.nodes:
        if isinstance(node, Contraction) and is_matmul(node):
            found = _match(node, sources, places) or match_gradient(node, sources)
            if found is not None:
                outcomes[node] = (
                    _finished(found, node, sources, backend) if isinstance(found, Fusion) else found
                )
    _keep_those_that_free_their_scores(outcomes, sources, program)
    restated = {
        old: new for f in outcomes.values() if isinstance(f, Fusion) for old, new in f.restated.items()
    }

    def rule(node: Node) -> Replacement | Decline | None:
        if not isinstance(found := outcomes.get(node), Fusion):
            return found
        name = "attention gradient" if isinstance(found.node, AttentionGradient) else "attention"
        return Replacement(name, [found.node])

    replace_nodes(program, log, rule)
    program.nodes = [restated.get(node, node) for node in program.nodes]
    remove_dead_code(program)


def _finished(fusion: Fusion, second: Node, sources: Sources, backend: Backend) -> Fusion | Decline:
    node = fusion.node
    if backend.device != "local" or not _stores_on_a_cpu(node, sources):
        node.weight = sources.recomputed(node.weight, node)
    elif isinstance(node, AttentionGradient):
        return Decline("so few scores are quicker to store")
    for each in (*fusion.passed, second):
        node.inherit(each)
    return Decline("it would read too many tensors") if len(node.reads) > MOST_BUFFERS + 4 else fusion


def _stores_on_a_cpu(node: Attention, sources: Sources) -> bool:
    scores = volume([node.m, node.key]).example
    if scores <= _MOST_STORED_IF_MASKED:
        return True
    exposed = replace(node, score=sources.recomputed(node.score, node))
    if visibility(exposed) is None:
        return scores <= _MOST_STORED
    if isinstance(node, AttentionGradient):
        node.score = exposed.score
    return False


def _keep_those_that_free_their_scores(
    outcomes: dict[Node, Fusion | Decline], sources: Sources, program: Program
) -> None:
    """Gradients share their scores, so they stand or fall together."""
    escaping, is_settled = program.escaping, False
    while not is_settled:
        fusions = {second: found for second, found in outcomes.items() if isinstance(found, Fusion)}
        gone = {node for second, f in fusions.items() for node in (second, *f.passed, *f.restated)}
        still_read = {buffer for fusion in fusions.values() for buffer in fusion.node.reads} | escaping
        is_settled = True
        for second, fusion in fusions.items():
            freed = (
                gone
                if isinstance(fusion.node, AttentionGradient)
                else {second, *fusion.passed, *fusion.restated}
            )
            buffers = [buffer for node in fusion.passed for buffer in node.writes]
            if any(
                buffer in still_read or not freed.issuperset(sources.readers[buffer]) for buffer in buffers
            ):
                outcomes[second], is_settled = Decline("the scores or probabilities have another user"), False


def _match(second: Contraction, sources: Sources, places: Mapping[Node, int]) -> Fusion | Decline | None:
    (key,), passed = second.k, list[Node]()

    def reaching(value: Expr, kind: type[Node]) -> tuple[Expr, Expr | None]:
        value = value if sources.loads_of(value, kind) else sources.through_maps(value, passed)
        found = sources.loads_of(value, kind)
        return value, found[0] if len(found) == 1 else None

    weighted, probability = reaching(second.lhs, Softmax)
    if probability is None:
        return None
    softmax = sources.producers[probability.buffer]
    assert isinstance(softmax, Softmax)
    placed = dict(zip(softmax.variables, probability.indices, strict=True))
    score, read = reaching(substitute(softmax.store.value, placed), Contraction)
    if read is None or not is_matmul(first := sources.producers[read.buffer]):
        return None
    assert isinstance(first, Contraction)

    if (weight := factor_of(weighted, probability)) is None or first.dtype != second.dtype:
        return Decline("the probabilities are changed by more than a factor")
    if refusal := unless_direct([score], [read]):
        return refusal
    rows = {variable: index for variable, index in placed.items() if variable != softmax.axis}
    if (placed[softmax.axis], softmax.axis.extent) != (key.index, key.extent) or any(
        key in index.variables for index in rows.values()
    ):
        return Decline("the softmax is not over the keys")
    if isinstance(dot := sources.dot(read, second, "dot", "d"), Decline):
        return dot
    if refusal := unless_heads_fit([dot.depth, second.n], _DEEPEST_HEAD):
        return refusal

    fused = Attention(
        *(second.batch, second.m, second.n, second.dtype, list(second.stores)),
        key=key,
        depth=dot.depth,
        queries=dot.queries,
        keys=dot.keys,
        values=second.rhs,
        score=Rewriter(exprs={read: dot.slot})(score),
        weight=weight,
        safe=softmax.safe,
        operand_dtype=first.operand_dtype if first.operand_dtype == second.operand_dtype else "",
    )
    fusion = Fusion(fused, [first, softmax, *passed])
    readers = dict.fromkeys(r for node in fusion.passed for b in node.writes for r in sources.readers[b])
    later = [r for r in readers if isinstance(r, Reduce) and places[r] > places[second]]
    _restate_reductions(fusion, later, score, rows, sources)
    return fusion


def _restate_reductions(
    fusion: Fusion, reductions: list[Reduce], score: Expr, rows: Mapping[Var, Index], sources: Sources
) -> None:
    """The maximum of each row of scores, and the sum of its exponentials, follow from what the kernel has."""
    node = fusion.node
    rows = {variable: index for variable, index in rows.items() if variable.extent != 1}
    shape, place = extents_of(rows), tuple(rows.values())
    if not reductions or volume(rows) != volume([node.batch, node.m]):
        return
    if invert([node.batch, node.m], flatten(place, shape), volume(rows), node.m.index) is None:
        return
    peaks, totals = Buffer(shape, node.dtype), Buffer(shape, node.dtype)
    for each in reductions:
        kept, reduced = ([v for v in loops if v.extent != 1] for loops in (each.variables, each.reduced))
        if extents_of(kept) != shape or extents_of(reduced) != (node.key.extent,):
            continue
        passed: list[Node] = []
        value = sources.through_maps(each.store.value, passed)
        placed = dict(zip([*kept, *reduced], [*place, node.key.index], strict=True))
        largest, total = load(peaks, indices_of(kept)), load(totals, indices_of(kept))
        # The kernel's maximum passes over a NaN, and its total is NaN beside an infinite score.
        is_infinite = largest.equals(math.inf)
        if each.reduction == "max" and substitute(value, placed) is score:
            restated = select(is_nan(total) & ~is_infinite, total, largest)
        elif each.reduction == "add" and value.op == "exp" and value.args[0].op == "sub":
            scores, shift = value.args[0].args
            if substitute(scores, placed) is not score or reduced[0] in shift.variables:
                continue
            restated = select(is_infinite, 1, total) * apply("exp", largest - shift)
        else:
            continue
        store = Store(each.store.buffer, each.store.indices, restated)
        fusion.restated[each] = Map(each.variables, [store], origins=each.origins)
        fusion.passed += passed
    if fusion.restated:
        node.stores += [Store(peaks, place, node.largest), Store(totals, place, node.total)]


PASS = LoopPass("fuse-attention", fuse_attention, optional=True, fuses=True)
