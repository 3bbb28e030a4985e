"""Segments, and the steps of a radix sort, with a thread for each point."""

from ..codegen.stepwise import deal, reduce_segment
from ..loops.domain import extents_of, volume
from ..loops.expr import Rewriter
from ..loops.index import unflatten
from ..loops.stepwise import Deal, Segments
from .elementwise import thread_for_each
from .emitter import GpuEmitter


def generate_stepwise(g: GpuEmitter, node: Segments | Deal) -> None:
    with thread_for_each(g, volume(node.variables)) as number:
        point = dict(zip(node.variables, unflatten(number, extents_of(node.variables)), strict=True))
        if isinstance(node, Deal):
            deal(g, node, point)
        else:
            reduce_segment(g, node, Rewriter(point))
