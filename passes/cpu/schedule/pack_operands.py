"""Copies a product's operands, at load or ahead of it, into the order that its kernel reads. Exact."""

from collections.abc import Mapping

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of
from ...loops.expr import Expr, Rewriter, substitute
from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Contraction, Node
from ...loops.program import Program
from ...schedule.phases import remove_dead_code
from ..algorithms import images_as_batches, orient
from ..backend import CpuBackend
from ..operands import with_packed_operands
from ..packed import Packed
from ..pairs import half_of


def pack_operands(program: Program, backend: CpuBackend, log: Log) -> None:
    nodes: list[Node] = []
    tables: dict[Buffer, Packed] = {}
    for node in program.nodes:
        if type(node) is not Contraction:
            nodes.append(node)
            continue
        orient(node)
        copies, product = with_packed_operands(node, backend.machine)
        for copy in copies:
            log.applied(node, "at load" if copy.at_load else "at each call")
        if not copies:
            log.declined(node, "with so few rows, the kernel copies what it needs as it goes")
        nodes += [*copies, product]
        if product.starts is None:
            images_as_batches(product)
        if _packs_a_bf16_table(node, product):
            tables[node.rhs.buffer] = product
    for node in nodes if tables else ():
        _look_up_in_panels(node, tables)
    program.nodes = nodes
    remove_dead_code(program)


def _packs_a_bf16_table(source: Contraction, product: Packed) -> bool:
    read, loops = source.rhs, (source.n, *source.k)
    if (
        read.op != "load"
        or (read.buffer.role, read.buffer.dtype) != ("weight", "bf16")
        or len(product.k) != 1
    ):
        return False
    return (read.indices, read.buffer.shape) == (indices_of(loops), extents_of(loops))


def _look_up_in_panels(node: Node, tables: Mapping[Buffer, Packed]) -> None:
    """An embedding reads its tied head's copy, so that the module keeps no other."""
    replacements: dict[Expr, Expr] = {}
    for read in node.loads:
        if (head := tables.get(read.buffer)) is not None and read.indices[0].lookups and not node.at_load:
            row, column = read.indices
            value = substitute(head.rhs, {head.n: row, head.k[0]: column // (1 + head.is_paired)})
            replacements[read] = half_of(value, column % 2) if head.is_paired else value
    node.rewrite(Rewriter(exprs=replacements))


PASS = LoopPass("pack-operands", pack_operands)
