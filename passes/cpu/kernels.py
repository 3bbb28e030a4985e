"""The planner and the generator for each kind of node."""

from ..._base.errors import UsageError
from ..codegen.planner import Generator
from ..loops.fourier import Fourier
from ..loops.nodes import Attention, Check, Map, Node, Rows, Scan, Scatter, Sort
from ..loops.stepwise import Deal, Segments
from . import winograd
from .attention import emit_attention
from .attention_plan import AttentionPlanner
from .byte_products import WordProduct, emit_word_product
from .elementwise import emit_planned_map
from .elementwise_plan import MapPlanner
from .emitter import CpuEmitter
from .fourier import emit_fourier
from .machine import Machine
from .matmul import emit_matmul
from .matmul_plan import ProductPlanner
from .packed import Packed
from .paired_attention import emit_paired_attention
from .quantised.matmul import emit_quantised
from .quantised.nodes import RoundedRows, Rounding, Tiled
from .quantised.plan import QuantisedPlanner
from .quantised.rounding import emit_rounding
from .quantised.rows import RoundedRowsPlanner, emit_rounded_rows
from .rows import emit_rows
from .rows_plan import RowsPlanner
from .scan import emit_scan
from .segments import emit_segments
from .serial import emit_check, emit_deal, emit_scatter
from .sliding import Sliding, SlidingPlanner, emit_sliding
from .sort import emit_sort
from .streamed_attention import StreamPlanner, emit_streamed, is_streamed
from .words import word_reader


def generator_for(node: Node, machine: Machine) -> Generator[CpuEmitter]:
    match node:
        case Map():
            read = word_reader(node.exprs)
            nest = MapPlanner(
                node.variables, [store.rewritten(read) for store in node.stores], machine, shared=True
            )
            return Generator("elementwise", nest, emit_planned_map)
        case RoundedRows():
            return Generator("rows", RoundedRowsPlanner(node, machine), emit_rounded_rows)
        case Rows():
            return Generator("rows", RowsPlanner(node, machine), emit_rows)
        case Packed():
            kind = "convolution" if node.is_convolution else "matmul"
            return Generator(kind + "_bf16" * node.is_paired, ProductPlanner(node, machine), emit_matmul)
        case Tiled():
            kind = f"{'convolution' if len(node.k) > 1 else 'matmul'}_int{node.bits}"
            return Generator(kind, QuantisedPlanner(node, machine), emit_quantised)
        case Rounding():
            return Generator.fixed("rounding", node, emit_rounding)
        case Sliding():
            return Generator("depthwise", SlidingPlanner(node, machine), emit_sliding)
        case Attention() if is_streamed(node, machine):
            return Generator("attention", StreamPlanner(node, machine), emit_streamed)
        case Attention():
            planner = AttentionPlanner(node, machine)
            if planner.is_paired:
                return Generator("attention_bf16", planner, emit_paired_attention)
            return Generator("attention", planner, emit_attention)
        case winograd.OutputTransform():
            return Generator.fixed("winograd", node, winograd.emit_output_transform)
        case Check():
            return Generator.fixed("guard", node, emit_check)
        case Scatter():
            return Generator.fixed("scatter", node, emit_scatter)
        case Scan():
            return Generator.fixed("scan", node, emit_scan)
        case WordProduct():
            return Generator.fixed("matmul_int8", node, emit_word_product)
        case Segments():
            return Generator.fixed("segments", node, emit_segments)
        case Fourier():
            return Generator.fixed("fourier", node, emit_fourier)
        case Deal():
            return Generator.fixed("sort", node, emit_deal)
        case Sort():
            return Generator.fixed("sort", node, emit_sort)
    raise UsageError(f"the CPU has no kernel for a {type(node).__name__}: run the passes before choose-plans")
