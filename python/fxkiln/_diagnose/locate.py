"""Finds the node and the pass to blame for a mismatch.

Returning every intermediate would change what is fused, and an intermediate may differ harmlessly. So a
prefix of the graph is compiled, eager computes the rest from its values, and the final results are judged.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from .._base.errors import Error
from .._base.progress import announce
from .._base.signature import TensorType
from .._decompose.build import build_graph
from .._graph import stepping, variants
from .._graph.specs import DTYPE_NAMES, Origin, TensorSpec
from .._graph.widening import Widened, widened
from ..pipelines.stages import KERNELS
from .compare import Comparison, compare
from .trial import Judge, TrialCompiler, first_true

DECOMPOSITION = "decompose"

# An error is the fault's, not rounding's, once it is this many times that of a compile without the fault.
_ABOVE_ROUNDING = 30
_ROUNDING = {"f64": 1e-13, "f32": 1e-5, "f16": 2e-3, "bf16": 1.6e-2}


@dataclass
class Fault:
    """`pass_name` is None if the graph itself, not the compiler, is at fault."""

    origin: Origin | None = None
    difference: Comparison | None = None
    pass_name: str | None = None
    # With these passes left out, the whole graph matches eager.
    cure: tuple[str, ...] = ()
    confirmed: bool = False
    notes: list[str] = field(default_factory=list)


def locate(judge: Judge, builder: TrialCompiler, *, confirm: bool = True) -> Fault:
    """The compiled graph must be known to fail `judge`."""
    announce("locate", "run the primitives in eager")
    fault = Fault()
    try:
        if judge.fails(judge.finish_in_eager()):
            return _in_decomposition(judge)
        limit = _find_pass(fault, judge, builder)
        if confirm and len(fault.cure) > 1 and _worst(judge, builder, fault.cure[:1]) <= judge.tolerance:
            fault.cure = fault.cure[:1]
        nodes = _find_node(fault, judge, builder, limit)
        if confirm and nodes:
            _confirm(fault, judge, builder, nodes, limit)
    except Error as error:
        fault.notes.append(f"the search stopped, because a variant of the graph failed: {error}")
    return fault


def _error(comparisons: Sequence[Comparison]) -> float:
    return max((each.error for each in comparisons), default=0.0)


def _worst(judge: Judge, builder: TrialCompiler, skip: Sequence[str]) -> float:
    announce("locate", f"compile without {', '.join(skip)}")
    return _error(judge(builder.run(judge.graph, judge.values, skip)))


def _find_pass(fault: Fault, judge: Judge, builder: TrialCompiler) -> float:
    """Bisects the optional passes on the whole graph. Returns the error that rounding stays below."""
    passes, errors = builder.optional_passes, {}

    def fails(count: int) -> bool:
        errors[count] = _worst(judge, builder, passes[count:])
        return errors[count] > judge.tolerance

    if count := first_true(-1, len(passes), fails):
        fault.pass_name, fault.cure = passes[count - 1], tuple(passes[count - 1 :])
        return min(judge.tolerance, _ABOVE_ROUNDING * max(errors[count - 1], judge.tolerance / 1000))
    if judge.fails(judge.finish_in_eager(wide=False)):
        fault.notes.append(
            "eager PyTorch differs too when it computes in the graph's own dtypes; "
            "try --nonfinite, or --keep-f32 on the nodes that lose precision"
        )
    else:
        fault.pass_name = KERNELS
    return judge.tolerance


def _find_node(fault: Fault, judge: Judge, builder: TrialCompiler, limit: float) -> list[fx.Node]:
    """Bisects the source's nodes. Returns the primitives that hold the results of the one that it blames."""
    groups = variants.source_groups(judge.graph)
    spoilt: dict[int, dict[fx.Node, Tensor]] = {}

    def fails(count: int) -> bool:
        announce("locate", f"compile the first {count} of {len(groups)} nodes")
        nodes = list(itertools.chain(*groups[:count]))
        if not (live := variants.live_after(nodes)):
            return False
        got = dict(zip(live, builder.run(variants.prefix(judge.graph, nodes), judge.values), strict=True))
        if _error(judge(judge.finish_in_eager(got))) <= limit:
            return False
        spoilt[count] = {node: got[node] for node in groups[count - 1] if node in got}
        return True

    own = spoilt.get(first_true(0, len(groups) + 1, fails))
    if not own:
        fault.notes.append(
            "every value is right when the graph returns it in place of updating anything, so the fault is "
            "in an update, in the order of the kernels, or in what an earlier call left behind"
        )
        return []
    node, fault.difference = _most_wrong(judge, own)
    fault.origin = stepping.origin(node)
    if fault.pass_name and fault.difference.error <= _ROUNDING.get(node.meta["type"].dtype, 0):
        fault.notes.append("that error is no more than rounding, which the rest of the graph amplifies")
    return list(own)


def _most_wrong(judge: Judge, got: dict[fx.Node, Tensor]) -> tuple[fx.Node, Comparison]:
    pairs = [
        (node, compare(stepping.origin(node).node, got[node], want, judge.tolerance, node.meta["type"].dtype))
        for node, want in zip(got, judge.evaluate(list(got)), strict=True)
    ]
    return max(pairs, key=lambda pair: pair[1].error)


def _confirm(fault: Fault, judge: Judge, builder: TrialCompiler, nodes: list[fx.Node], limit: float) -> None:
    """The whole graph, returning only these values more, must still fail, and they must be wrong in it."""
    announce("locate", "confirm on the whole graph")
    returned = stepping.results_of(judge.graph)
    extra = [node for node in nodes if node not in returned]
    results = builder.run(variants.exposing(judge.graph, extra), judge.values)
    by_node = dict(zip([*extra, *returned], results, strict=True))
    got = {node: by_node[node] for node in nodes}
    fault.confirmed = judge.fails(results[len(extra) :]) and _error(judge(judge.finish_in_eager(got))) > limit
    if fault.confirmed:
        fault.difference = _most_wrong(judge, got)[1]
    else:
        fault.notes.append("the fault does not show at this node when the whole graph also returns it")


def _in_decomposition(judge: Judge) -> Fault:
    """Compares each node of the source with its own primitives, on eager's operands."""
    fault, wide, graph = Fault(pass_name=DECOMPOSITION), Widened(), judge.graph

    def visit(node: fx.Node, args: Any, kwargs: Any) -> Any:
        announce("locate", f"decompose {stepping.origin(node).node}")
        got = [] if "draws" in node.meta else _through_primitives(node, *widened((args, kwargs)))
        with wide:
            want = stepping.call(node, args, kwargs)
        for mine, theirs in zip(got, stepping.tensors_in(want), strict=False):
            difference = compare(stepping.origin(node).node, mine, widened(theirs), judge.tolerance)
            if difference.error > (fault.difference.error if fault.difference else 0):
                fault.origin, fault.difference = stepping.origin(node), difference
        return want

    known = stepping.bound(graph.original, widened(stepping.fresh(graph, judge.values)))
    for _ in stepping.walk(graph.original.graph.nodes, known, visit):
        if fault.difference is not None and not fault.difference.ok:
            fault.confirmed = True
            return fault
    fault.notes.append(
        "the primitives differ from the source even in eager, though no one node is beyond the tolerance"
        + ("; this one differs most" if fault.origin else "")
    )
    return fault


def _through_primitives(node: fx.Node, args: Any, kwargs: Any) -> list[Tensor]:
    """Nothing for a node that cannot stand alone."""
    alone, operands = fx.Graph(), stepping.tensors_in((args, kwargs))
    if not operands or any(operand.dtype not in DTYPE_NAMES for operand in operands):
        return []
    specs = [
        TensorSpec(
            f"x{n}", TensorType(DTYPE_NAMES[t.dtype], tuple(t.shape)), t.stride(), int(t.storage_offset())
        )
        for n, t in enumerate(operands)
    ]
    placeholders = iter([alone.placeholder(spec.name) for spec in specs])
    args, kwargs = stepping.map_tensors(lambda _: next(placeholders), (args, kwargs))
    alone.output(alone.create_node(node.op, node.target, tuple(args), kwargs))
    try:
        return stepping.tensors_in(build_graph(alone, specs).evaluate(operands).outputs)
    except Error:
        return []
