"""softmax(f(q @ k)) @ v -> one node that never stores the scores.

`f` is any elementwise expression: scales, biases and masks. The probabilities are not rounded to a
half type on their way to the second product.
"""

from collections.abc import Mapping, Sequence

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.expr import Expr, Rewriter, const, slot, substitute, walk
from ..loops.index import Var
from ..loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ..loops.nodes import Attention, Contraction, Map, Node, Softmax
from ..loops.program import Program
from ..step import Decline
from .inline import MOST_BUFFERS
from .phases import remove_dead_code

# A head must fit in a kernel's private memory.
_DEEPEST_HEAD = 512


def fuse_attention(program: Program, backend: Backend, log: Log) -> None:
    producers, readers, escaping = program.producers(), program.readers(), program.escaping
    replace_nodes(program, log, lambda node: _match(node, producers, readers, escaping))
    remove_dead_code(program)


def _is_matmul(node: Node | None) -> bool:
    return isinstance(node, Contraction) and len(node.k) == 1 and not node.at_load and node.starts is None


def _source(value: Expr, producers: Mapping[Buffer, Node], kind: type[Node]) -> Expr | None:
    found = [load for load in value.loads if isinstance(producers.get(load.buffer), kind)]
    return found[0] if len(found) == 1 else None


def _factor_of(value: Expr, term: Expr) -> Expr | None:
    """w such that value = w * term. A choice between the term and zero is none: it also removes a NaN."""
    if value is term:
        return const(1, term.dtype)
    holding = [term in arg.loads for arg in value.args]
    if holding.count(True) != 1 or (inner := _factor_of(value.args[holding.index(True)], term)) is None:
        return None
    if value.op == "round_to":
        return inner
    if value.op == "mul":
        return inner * value.args[holding.index(False)]
    if value.op == "div" and holding[0]:
        return inner / value.args[1]
    return None


def _match(
    second: Node,
    producers: Mapping[Buffer, Node],
    readers: Mapping[Buffer, Sequence[Node]],
    escaping: set[Buffer],
) -> Replacement | Decline | None:
    if not _is_matmul(second):
        return None
    assert isinstance(second, Contraction)
    (key,), weighted, between = second.k, second.lhs, []
    if (read := _source(weighted, producers, Map)) is not None and isinstance(
        post := producers[read.buffer], Map
    ):
        value = substitute(post.stores[0].value, dict(zip(post.variables, read.indices, strict=True)))
        weighted, between = Rewriter(exprs={read: value})(weighted), [post]
    if (probability := _source(weighted, producers, Softmax)) is None:
        return None
    softmax = producers[probability.buffer]
    assert isinstance(softmax, Softmax)
    placed = dict(zip(softmax.variables, probability.indices, strict=True))
    score = substitute(softmax.store.value, placed)
    if (dot := _source(score, producers, Contraction)) is None or not _is_matmul(
        first := producers[dot.buffer]
    ):
        return None
    assert isinstance(first, Contraction)

    passing = [buffer for node in (first, softmax, *between) for buffer in node.writes]
    if any(len(readers[buffer]) > 1 or buffer in escaping for buffer in passing):
        return Decline("the scores or probabilities have another user")
    if (weight := _factor_of(weighted, probability)) is None or first.dtype != second.dtype:
        return Decline("the probabilities are changed by more than a factor")
    if any(e.op == "guarded" and dot in e.loads for e in walk([score])):
        return Decline("the scores are padded or concatenated")
    others = [index for variable, index in placed.items() if variable != softmax.axis]
    if (placed[softmax.axis], softmax.axis.extent) != (key.index, key.extent) or any(
        key in index.variables for index in others
    ):
        return Decline("the softmax is not over the keys")
    depth = Var("d", first.k[0].extent)
    axes = (first.batch, first.m, first.n)[3 - len(dot.indices) :]
    onto = Rewriter(dict(zip(axes, dot.indices, strict=True)) | {first.k[0]: depth.index})
    queries, keys = onto(first.lhs), onto(first.rhs)
    if key in queries.variables or second.m in keys.variables:
        return Decline("the scores are rearranged between the two products")
    if not all(0 < (size.static or 0) <= _DEEPEST_HEAD for size in (depth.extent, second.n.extent)):
        return Decline(f"a head's size is dynamic or above {_DEEPEST_HEAD}")

    score = Rewriter(exprs={dot: slot("dot", first.dtype)})(score)
    fused = Attention(
        *(second.batch, second.m, second.n, second.dtype, second.stores),
        key=key,
        depth=depth,
        queries=queries,
        keys=keys,
        values=second.rhs,
        score=score,
        weight=weight,
        safe=softmax.safe,
        operand_dtype=first.operand_dtype if first.operand_dtype == second.operand_dtype else "",
    )
    for node in (first, softmax, *between, second):
        fused.inherit(node)
    if len(fused.reads) > MOST_BUFFERS + 4:
        return Decline("it would read too many tensors")
    return Replacement("attention", [fused])


PASS = LoopPass("fuse-attention", fuse_attention, optional=True, fuses=True)
