"""Gives each product of whole numbers a kernel that rounds its activations, where that costs least.

That is the kernel that makes them if it holds whole groups, the product itself if it has few rows or each
thread has its own, and otherwise a kernel of their own. The numbers are the same in each case.
"""

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from functools import reduce
from typing import Any

from ...._base.encodings import BINARY_SCALES, GROUP
from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of, same_index, volume
from ...loops.expr import Expr, Rewriter, cast, conjuncts, const, load
from ...loops.index import Var, flatten, unflatten
from ...loops.lines import Lines, depends_on_place
from ...loops.loop_pass import Log, LoopPass
from ...loops.nodes import Map, Node, Rows, Store
from ...loops.program import Program
from ...loops.quantised import QuantisedProduct, is_byte, lines_of
from ...schedule.inline import inline_into, is_window
from ...schedule.phases import hoist_if_constant, pinned_buffers, remove_dead_code
from ..algorithms import images_as_batches
from ..arrangement import accesses
from ..backend import CpuBackend
from ..machine import Machine
from ..packing import runs_along
from ..quantised.nodes import FEW_ROWS, RoundedRows, Rounding, Tiled, block_of, blocks_for
from ..quantised.plan import takes_binary_scales

_MANY_ROWS = 96
# A row kernel that rounds takes one row at a time, and a shorter one then waits for its own sums.
_SHORTEST_ROW = 4 * GROUP
_DEEPEST_IN_SCRATCH = 1 << 14


def round_operands(program: Program, backend: CpuBackend, log: Log) -> None:
    products = [node for node in program.nodes if type(node) is QuantisedProduct]
    if not products:
        return
    # All or none, since products that read the same activations share their rounding.
    is_binary = all(takes_binary_scales(node, backend.machine) for node in products)
    if is_binary:
        log.applied(products[0], BINARY_SCALES)
    nodes: list[Node] = []
    made: dict[Lines, Rounding] = {}
    unrounded: dict[Node, Expr] = {}
    for node in program.nodes:
        if type(node) is QuantisedProduct:
            node = Tiled(**_fields(node), has_binary_scales=is_binary)
            is_shallow = volume(node.k).example <= _DEEPEST_IN_SCRATCH
            if is_shallow and node.m.extent.example <= FEW_ROWS:
                # Each thread rounds so few for itself sooner than one kernel can follow another.
                log.applied(node, "in the product")
            else:
                if is_shallow and _repeats_little(node, backend.machine):
                    unrounded[node] = node.lhs
                nodes += _read_blocks(node, made)
        nodes.append(node)
    program.nodes = nodes
    producers, readers, pinned = program.producers(), program.readers(), pinned_buffers(program)
    for rounding in made.values():
        place = _join_source(program, rounding, producers, readers, pinned)
        product, *others = readers[rounding.store.buffer]
        if place is None and not others and isinstance(product, Tiled) and product in unrounded:
            product.lhs, product.reads_blocks, place = unrounded[product], False, "in the product"
        log.applied(rounding, place or "on its own")
        for reader in (product, *others):
            if isinstance(reader, Tiled) and reader.reads_blocks:
                reader.is_inside = _inside_of(reader, rounding)
    remove_dead_code(program)
    for node in program.nodes:
        if isinstance(node, Tiled) and node.batch.extent == 1:
            images_as_batches(node)
    if backend.machine.needs_headroom:
        _mark_headroom(program)


def _inside_of(node: Tiled, rounding: Rounding) -> Expr | None:
    """The tests of a padded image that the first tap decides. A tile seldom lies in one column of it."""
    value = rounding.store.value
    if node.has_group_scales:  # A NaN in one of those must reach the results at the edge too.
        return None
    if len(node.k) < 3 or value.op != "guarded" or value.args[2] is not const(0, value.dtype):
        return None
    at = Rewriter(dict(zip(rounding.variables[:-1], node.lhs.indices, strict=False)))
    tests = [at(test) for test in conjuncts(value.args[0])]
    tests = [t for t in tests if t.op == "nonneg" and not t.loads and t.variables == {node.m, node.k[0]}]
    return reduce(Expr.__and__, tests) if tests else None


def _mark_headroom(program: Program) -> None:
    """Only now is it known which roundings take a model's own bytes, since they have joined their sources."""
    stored = {store.buffer: store.value for node in program.nodes for store in node.all_stores}
    for node in program.nodes:
        if isinstance(node, Tiled):
            node.has_headroom = not is_byte(stored[node.lhs.buffer] if node.reads_blocks else node.lhs)


def _repeats_little(node: Tiled, machine: Machine) -> bool:
    """If it rounds for itself: because it has few rows, or each is read by about one thread."""
    is_small, rows = node.word.buffer.nbytes.example <= machine.cache_bytes // 4, node.m.extent.example
    return len(node.k) == 1 and (rows <= 2 * FEW_ROWS or (is_small and rows >= _MANY_ROWS))


def _fields(node: Node) -> dict[str, Any]:
    return {item.name: getattr(node, item.name) for item in fields(node)}


def _read_blocks(node: Tiled, made: dict[Lines, Rounding]) -> list[Rounding]:
    """Points the product at blocks, and returns the nest that makes them unless an earlier one does."""
    key, indices = lines_of(node)
    variables, value = key
    is_new = key not in made
    if is_new:
        store = Store(blocks_for(extents_of(variables), node.block), block_of(indices_of(variables)), value)
        made[key] = Rounding(variables, store, origins=node.origins[:1])
        hoist_if_constant(made[key])
    node.lhs, node.reads_blocks = load(made[key].store.buffer, block_of(indices)), True
    return [made[key]] if is_new else []


def _join_source(
    program: Program,
    rounding: Rounding,
    producers: dict[Buffer, Node],
    readers: Mapping[Buffer, list[Node]],
    pinned: Collection[Buffer],
) -> str | None:
    """Returns the kind of kernel that took the rounding, if one did."""
    value = rounding.store.value
    if len(value.loads) != 1 or rounding.at_load:
        return None
    source = value.loads[0].buffer
    maker = producers.get(source)
    is_private = readers[source] == [rounding] and source not in pinned
    if isinstance(maker, Map) and maker.is_plain and is_private and not (is_window(maker) or maker.at_load):
        stored = replace(maker.stores[0], value=cast(maker.stores[0].value, source.dtype))
        inline_into(rounding, replace(maker, stores=[stored]))
        return "with elementwise work"
    if isinstance(maker, Tiled) and not maker.writes_blocks and (moved := _moved(rounding, maker, maker.n)):
        maker.stores, maker.writes_blocks = [*maker.stores, moved], True
        program.nodes.remove(rounding)
        return "in an epilogue"
    if type(maker) is Rows and _sweeps_rows(maker) and (moved := _moved(rounding, maker, maker.column)):
        program.nodes.remove(rounding)
        rows = program.nodes[program.nodes.index(maker)] = RoundedRows(**_fields(maker), store=moved)
        producers |= dict.fromkeys(rows.writes, rows)
        return "in a row kernel"
    return None


def _sweeps_rows(node: Rows) -> bool:
    """Whether it takes a row at a time anyway, and not a row for each lane."""
    stores = [stage.store for stage in node.stages if stage.per_column or stage.reduction]
    large = [
        each for each in accesses(stores) if each.variables >= set(node.loops) and each.buffer.role != "local"
    ]
    return node.column.extent.example >= _SHORTEST_ROW and all(runs_along(x, node.column) for x in large)


def _moved(rounding: Rounding, maker: Node, along: Var) -> Store | None:
    """The rounding's store in the loops of `maker`, if that makes each line in order along one loop."""
    (*rows, depth), value = rounding.variables, rounding.store.value
    (read,) = value.loads
    sources = [store for store in maker.all_stores if store.buffer is read.buffer]
    if len(sources) != 1 or depth.extent != along.extent or volume(rounding.variables) != read.buffer.numel:
        return None
    (source,) = sources
    line = (source.address - along.index) // along.extent
    if (
        along in line.variables
        or depends_on_place(value)
        or not same_index(
            read.address, flatten(indices_of(rounding.variables), extents_of(rounding.variables))
        )
        or not same_index(source.address, line * along.extent + along.index)
    ):
        return None
    made = source.target if isinstance(maker, Rows) else cast(source.value, source.buffer.dtype)
    value = Rewriter(exprs={read: made})(value)
    return Store(rounding.store.buffer, block_of([*unflatten(line, extents_of(rows)), along.index]), value)


PASS = LoopPass("round-operands", round_operands)
