"""With a `precision`: a product, convolution or embedding of a weight -> one of that weight's narrow form.

The results change by the rounding of both operands. With none, a weight that the graph holds as bytes is
still not widened at load, and nothing is rounded.

A precision is defined on the source's operations, and `keep_f32` names its nodes, so this pass alone decides
by where a nest came from.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from .._base.report import Layer, Report
from .loops.expr import Expr
from .loops.loop_pass import Log, PrecisionPass
from .loops.nodes import Contraction, Map, Node, Reduce
from .loops.program import Program
from .narrowing.activations import shorten_activations
from .narrowing.layers import (
    TABLES_KEEP_8_BITS,
    Narrowed,
    narrow_product,
    narrow_table,
    product_read,
    table_read,
)
from .narrowing.quantised_models import narrow_quantised
from .narrowing.sources import Sources
from .narrowing.storage import NarrowWeights
from .schedule.phases import remove_dead_code
from .step import Decline

_PRODUCTS = ("aten.mm", "aten.mm.dtype", "aten.bmm", "aten.convolution", "fxkiln.grouped_mm")
# Together, the small weights are at most one part in so many, so they add at most 0.3 bits a parameter.
_SMALL_SHARE = 12


def narrow_weights(
    programs: Sequence[Program],
    precision: str | None,
    keep_f32: Sequence[str],
    logs: Sequence[Log],
    report: Report,
) -> None:
    weights, sources = NarrowWeights(), [Sources(program) for program in programs]
    tables = _table_sizes(programs, sources)
    wider = _kept_at_8_bits(programs, sources, tables) if precision == "int4" else {}
    multiplied: set[str] = set()
    rounding: list[Node] = []

    def narrowed(node: Node, own: Sources) -> Narrowed | Decline | None:
        is_kept = any(fnmatchcase(each.node, pattern) for each in node.origins[:1] for pattern in keep_f32)
        if found := narrow_quantised(node, None if is_kept else precision, own):
            return found
        if precision is None:
            return None
        if is_kept:
            return Decline("keep_f32 names it")
        if isinstance(node, Map):
            return narrow_table(node, precision, own, weights, multiplied, max(tables.values(), default=0))
        if not isinstance(node, Contraction):
            return Decline("it is summed element by element: it is depthwise, of integers, or a single line")
        if isinstance(outcome := narrow_product(node, precision, own, weights, wider), Narrowed):
            multiplied.add(outcome.weight)
            rounding.append(outcome.node)
        return outcome

    # Products go first, so that each table knows whether it has a tied head.
    for is_due in (_is_product, _is_embedding):
        for program, own, log in zip(programs, sources, logs, strict=True):
            outcomes = [(node, narrowed(node, own) if is_due(node) else None) for node in program.nodes]
            program.nodes = [each for pair in outcomes for each in _recorded(*pair, log, report)]
    for program, log in zip(programs, logs, strict=True):
        remove_dead_code(program)
        shorten_activations(program, rounding, log)
    read = (buffer for p in programs for buffer in (*p.readers(), *p.escaping) if buffer.role == "weight")
    if precision is not None and not report.narrowed:
        report.notes.append(f"no layer was narrowed to {precision}; `fxkiln inspect` or the report says why")
    report.encodings += weights.encodings({buffer.name for buffer in read})


def _table_sizes(programs: Sequence[Program], sources: Sequence[Sources]) -> dict[str, int]:
    nodes = ((node, own) for program, own in zip(programs, sources, strict=True) for node in program.nodes)
    return _sizes(
        table_read(node, own) for node, own in nodes if isinstance(node, Map) and _is_embedding(node)
    )


def _sizes(reads: Iterable[Expr | Decline]) -> dict[str, int]:
    return {read.buffer.name: read.buffer.numel.example for read in reads if isinstance(read, Expr)}


def _kept_at_8_bits(
    programs: Sequence[Program], sources: Sequence[Sources], tables: Collection[str]
) -> dict[str, str]:
    """A small weight costs as much accuracy as a large one, or more, and saves little room."""
    nodes = ((node, own) for program, own in zip(programs, sources, strict=True) for node in program.nodes)
    sizes = _sizes(product_read(node, own) for node, own in nodes if isinstance(node, Contraction))
    sizes = {name: size for name, size in sizes.items() if name not in tables}
    room, small = sum(sizes.values()) // _SMALL_SHARE, dict[str, str]()
    for size, count in sorted(Counter(sizes.values()).items()):
        if (room := room - size * count) >= 0:
            small |= {name: "the smallest weights keep 8 bits" for name in sizes if sizes[name] == size}
    return small | dict.fromkeys(tables, TABLES_KEEP_8_BITS)


def _is_product(node: Node) -> bool:
    is_sum_of_products = isinstance(node, Reduce) and any(each.op in _PRODUCTS for each in node.origins[:1])
    return is_sum_of_products or isinstance(node, Contraction)


def _is_embedding(node: Node) -> bool:
    return isinstance(node, Map) and any(each.op == "aten.embedding" for each in node.origins[:1])


def _recorded(node: Node, outcome: Narrowed | Decline | None, log: Log, report: Report) -> list[Node]:
    if outcome is None:
        return [node]
    source, location = next(((each.node, each.location) for each in node.origins), ("", ""))
    if isinstance(outcome, Decline):
        log.declined(node, outcome.reason)
        report.not_narrowed.append(Layer(log.function, source, location, reason=outcome.reason))
        return [node]
    log.applied(node, outcome.precision)
    report.narrowed.append(
        Layer(log.function, source, location, outcome.weight, outcome.precision, outcome.reason)
    )
    return [*outcome.ahead, outcome.node]


PASS = PrecisionPass("narrow-weights", narrow_weights)
