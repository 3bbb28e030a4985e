"""With a `precision`: a product, convolution or embedding of a weight -> one of that weight's narrow form.

The results change by the rounding of both operands. A precision is defined on the source's operations, and
`keep_f32` names its nodes, so this pass alone decides by where a nest came from.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from .._base.report import Layer, Report
from .loops.loop_pass import Log, PrecisionPass
from .loops.nodes import Contraction, Map, Node, Reduce
from .loops.program import Program
from .narrowing.layers import Narrowed, narrow_product, narrow_table, table_read
from .narrowing.sources import Sources
from .narrowing.storage import NarrowWeights
from .schedule.phases import remove_dead_code
from .step import Decline

_PRODUCTS = ("aten.mm", "aten.mm.dtype", "aten.bmm", "aten.convolution", "fxkiln.grouped_mm")


def narrow_weights(
    programs: Sequence[Program], precision: str, keep_f32: Sequence[str], logs: Sequence[Log], report: Report
) -> None:
    weights, sources = NarrowWeights(), [Sources(program) for program in programs]
    embeddings = [
        (n, own) for p, own in zip(programs, sources, strict=True) for n in p.nodes if _is_embedding(n)
    ]
    reads = (table_read(node, own) for node, own in embeddings if isinstance(node, Map))
    tables = {read.buffer.name for read in reads if not isinstance(read, Decline)}
    multiplied: set[str] = set()

    def narrowed(node: Node, own: Sources) -> Narrowed | Decline:
        if any(fnmatchcase(origin.node, pattern) for origin in node.origins[:1] for pattern in keep_f32):
            return Decline("keep_f32 names it")
        if isinstance(node, Map):
            return narrow_table(node, precision, own, weights, multiplied)
        if not isinstance(node, Contraction):
            return Decline("it is summed element by element: it is depthwise, of integers, or a single line")
        if isinstance(outcome := narrow_product(node, precision, own, weights, tables), Narrowed):
            multiplied.add(outcome.weight)
        return outcome

    # Products go first, so that each table knows whether it has a tied head.
    for is_due in (_is_product, _is_embedding):
        for program, own, log in zip(programs, sources, logs, strict=True):
            for place, node in enumerate(program.nodes):
                if is_due(node):
                    program.nodes[place] = _recorded(node, narrowed(node, own), log, report)
    for program in programs:
        remove_dead_code(program)
    read = (buffer for p in programs for buffer in (*p.readers(), *p.escaping) if buffer.role == "weight")
    report.encodings += weights.encodings({buffer.name for buffer in read})


def _is_product(node: Node) -> bool:
    is_sum_of_products = isinstance(node, Reduce) and any(each.op in _PRODUCTS for each in node.origins[:1])
    return is_sum_of_products or isinstance(node, Contraction)


def _is_embedding(node: Node) -> bool:
    return isinstance(node, Map) and any(each.op == "aten.embedding" for each in node.origins[:1])


def _recorded(node: Node, outcome: Narrowed | Decline, log: Log, report: Report) -> Node:
    source, location = next(((each.node, each.location) for each in node.origins), ("", ""))
    if isinstance(outcome, Decline):
        log.declined(node, outcome.reason)
        report.not_narrowed.append(Layer(log.function, source, location, reason=outcome.reason))
        return node
    log.applied(node, outcome.precision)
    report.narrowed.append(Layer(log.function, source, location, outcome.weight, outcome.precision))
    return outcome.node


PASS = PrecisionPass("narrow-weights", narrow_weights)
