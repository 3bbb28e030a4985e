"""Merges a node into the kernel that makes its input, where it can walk the elements in that kernel's order.

Elementwise nodes become the epilogue of a product, and reductions over the same rows share one
sweep with the elementwise work around them: a norm or a softmax with its residual and casts.
"""

from collections.abc import Mapping, Sequence

from ..codegen.backend import Backend
from ..loops.buffer import Buffer
from ..loops.domain import extents_of, indices_of, invert, same_index, volume
from ..loops.expr import Expr, Rewriter, walk
from ..loops.index import Var, exact_quotient, flatten, unflatten
from ..loops.loop_pass import Log, LoopPass
from ..loops.nodes import Map, Node, Product, Reduce, Rows, Stage, Store
from ..loops.program import Program
from ..step import Decline
from .form_rows import as_rows, natural_order
from .inline import MOST_BUFFERS, TOO_LARGE, is_window
from .phases import remove_dead_code

_RECENT_SIBLINGS = 4
_MOST_PARTS = 4
_OTHER_ORDER = Decline("it does not read each element just where its source makes it")
_TOO_FEW_ROWS = Decline("a kernel with so few rows would leave threads idle")


def fuse_nodes(program: Program, backend: Backend, log: Log) -> None:
    # A kernel runs at the place of one of its nodes. It may move down only while nothing reads it.
    places: dict[Node, int] = {}
    producers: dict[Buffer, Node] = {}
    already_read: set[Node] = set()
    row_kernels: list[Node] = []
    readers = program.readers()
    for place, node in enumerate(program.nodes):
        sources = list(dict.fromkeys(producers[b] for b in node.reads if b in producers))
        sources = [source for source in sources if source.at_load == node.at_load]
        ready = max((places[source] for source in sources), default=-1)
        hosts = sorted(sources, key=lambda source: (isinstance(source, Map), -places[source]))
        if isinstance(node, Reduce):
            hosts += [rows for rows in row_kernels[-_RECENT_SIBLINGS:] if rows.at_load == node.at_load]
        widens = _widens_for_a_reduction(node, readers)
        kernel, refusal = None, None
        for host in hosts:
            if widens and isinstance(host, Product):
                merged: Node | Decline | None = Decline("as an epilogue it would store twice the bytes")
            else:
                merged = _merge(host, node, can_wait=places[host] >= ready or host not in already_read)
            if isinstance(merged, Decline) and host in sources:
                refusal = refusal or merged
            if isinstance(merged, Node):
                kernel = merged
                log.applied(node, "rows" if isinstance(kernel, Rows) else "epilogue")
                host_place = places.pop(host)
                places[kernel] = host_place if host_place >= ready else place
                if host in already_read:
                    already_read.add(kernel)
                sources = [source for source in sources if source is not host]
                break
        if kernel is None:
            kernel = as_rows(node) if isinstance(node, Reduce) else node
            places[kernel] = place
            if refusal:
                log.declined(node, refusal.reason)
        if isinstance(kernel, Rows) and kernel not in row_kernels[-_RECENT_SIBLINGS:]:
            for sibling in row_kernels[-_RECENT_SIBLINGS:]:
                is_unread = already_read.isdisjoint({sibling, kernel}) and sibling not in sources
                if is_unread and _take_sibling(kernel, sibling):
                    log.applied(node, "shared sweep")
                    places[kernel] = max(places[kernel], places.pop(sibling))
                    row_kernels = [each for each in row_kernels if each is not sibling]
            row_kernels.append(kernel)
        already_read.update(sources)
        producers |= dict.fromkeys(kernel.writes, kernel)
    program.nodes = sorted(places, key=lambda node: (not node.at_load, places[node]))
    remove_dead_code(program)


def _widens_for_a_reduction(node: Node, readers: Mapping[Buffer, Sequence[Node]]) -> bool:
    """As an epilogue it would store twice the bytes that the reduction's kernel needs to compute it."""
    if not isinstance(node, Map) or len(node.stores) != 1:
        return False
    result = node.stores[0].buffer
    large = [source for source in node.reads if source.numel == result.numel]
    return (
        len(large) == 1
        and large[0].nbytes.example < result.nbytes.example
        and any(
            isinstance(reader, Reduce)
            and volume(reader.loops) == result.numel
            and not _starves_threads(as_rows(reader))
            for reader in readers[result][:1]
        )
    )


def _take_sibling(rows: Rows, sibling: Node) -> bool:
    """Lets one sweep serve both, if they read the same elements."""
    if not isinstance(sibling, Rows) or (sibling.loops, sibling.at_load) != (rows.loops, rows.at_load):
        return False
    shared = set(rows.loads) & set(sibling.loads)
    if not any(rows.column in found.variables for found in shared):
        return False
    if len({*rows.reads, *rows.writes, *sibling.reads, *sibling.writes}) > MOST_BUFFERS:
        return False
    rows.stages = [*sibling.stages, *rows.stages]
    rows.inherit(sibling)
    return True


def _merge(host: Node, node: Node, can_wait: bool) -> Node | Decline | None:
    """`can_wait` says whether the host may run after all the node's other sources."""
    if not isinstance(node, Map | Reduce) or not isinstance(host, Map | Product | Rows):
        return None
    if not can_wait:
        return Decline("its source has a reader that must run before its other operands are ready")
    if len({*host.reads, *host.writes, *node.reads}) > MOST_BUFFERS + 8:
        return Decline(TOO_LARGE)
    if any(isinstance(each, Map | Product) and len(each.stores) > len(each.writes) for each in (host, node)):
        return Decline("one of the two fills a tensor several elements at a time")
    merged: Node | Decline | None
    if isinstance(host, Rows):
        merged = _append_stage(host, node)
    elif isinstance(node, Map):
        merged = _append_epilogue(host, node)
        if merged is None and isinstance(host, Product) and (parts := _side_by_side(node, host)):
            merged = _append_epilogue(host, parts)
    elif isinstance(host, Product):
        return Decline("a product's tiles do not hold whole rows")
    elif is_window(host):
        return Decline("a window is quicker in a kernel of its own")
    else:
        merged = _start_rows(host, node)
    if isinstance(merged, Node):
        merged.inherit(host)
        merged.inherit(node)
    return merged or _OTHER_ORDER


def _solve(loops: Sequence[Var], read: Expr, store: Store) -> tuple[Rewriter, list[Var]] | None:
    """The iteration of `loops` at which `read` is the element that `store` writes."""
    if read.indices == indices_of(loops) and read.buffer.shape == extents_of(loops):
        return Rewriter(dict(zip(loops, store.indices, strict=True))), []
    solved = invert(loops, flatten(read.indices, read.buffer.shape), read.buffer.numel, store.position)
    return None if solved is None else (Rewriter(solved[0]), solved[1])


def _aligned(stores: Sequence[Store], made: Sequence[Store], forward: bool) -> list[Store] | None:
    """`stores` with each read of a buffer in `made` replaced, if all are of the element just made."""
    by_buffer = {store.buffer: store for store in made}
    replacements = {}
    for read in (found for store in stores for expr in store.exprs for found in expr.loads):
        if (source := by_buffer.get(read.buffer)) is not None:
            if not same_index(flatten(read.indices, read.buffer.shape), source.position):
                return None
            replacements[read] = source.value if forward else source.target
    rewrite = Rewriter(exprs=replacements)
    return [store.rewritten(rewrite) for store in stores]


def _first_read(node: Node, made: Sequence[Store]) -> tuple[Expr, Store] | None:
    loads = node.loads
    return next(((read, store) for store in made for read in loads if read.buffer is store.buffer), None)


def _append_epilogue(host: Map | Product, node: Map) -> Node | Decline | None:
    if isinstance(host, Product) and (by_row := host.row_stores):
        kinds = {store in by_row for store in host.stores if store.buffer in node.reads}
        if len(kinds) > 1:
            return None
    link = _first_read(node, host.stores)
    solved = _solve(node.variables, *link) if link else None
    if solved is None or solved[1]:
        return None
    stores = _aligned([store.rewritten(solved[0]) for store in node.stores], host.stores, forward=True)
    if stores is None:
        return None
    if isinstance(host, Product) and any(map(host.would_scatter, stores)):
        return Decline("as an epilogue it would store each channel on its own")
    host.stores += stores
    return host


def _side_by_side(node: Map, host: Product) -> Map | None:
    """A concatenation of parts as large as the product, restated to compute an element of each at once."""
    count = exact_quotient(volume(node.variables), volume([host.batch, host.m, host.n]))
    tests = [e for e in walk(node.exprs) if e.op == "nonneg" and len(e.variables) == 1]
    axes = {variable for test in tests for variable in test.variables}
    if count is None or len(axes) != 1 or not 1 < (count.static or 0) <= _MOST_PARTS:
        return None
    (axis,) = axes
    if axis.extent % count != 0:
        return None
    part = Var(axis.name, axis.extent // count)
    places = [Rewriter({axis: part.index + part.extent * n}) for n in range(count.example)]
    variables = tuple(part if variable == axis else variable for variable in node.variables)
    return Map(variables, [store.rewritten(place) for place in places for store in node.stores])


def _starves_threads(rows: Rows) -> bool:
    return rows.row.extent.example < 8 and rows.column.extent.example >= 2**14


def _start_rows(host: Map, node: Reduce) -> Rows | Decline | None:
    """Moves an elementwise kernel into the reduction that reads it."""
    rows = as_rows(node)
    link = _first_read(rows, host.stores)
    if link is None or volume(host.variables) != volume(rows.loops):
        return None
    if _starves_threads(rows):
        return _TOO_FEW_ROWS
    read, store = link
    position = flatten(read.indices, read.buffer.shape)
    visits = invert(rows.loops, position, read.buffer.numel, position)
    solved = invert(host.variables, store.position, store.buffer.numel, position)
    if visits is None or solved is None:
        return None
    made = [each.rewritten(Rewriter(solved[0])) for each in host.stores]
    aligned = _aligned([rows.stages[0].store], made, forward=False)
    if aligned is None:
        return None
    rows.stages = [*(Stage(each, True) for each in made), Stage(aligned[0], False, node.reduction)]
    return rows


def _append_stage(host: Rows, node: Map | Reduce) -> Rows | Decline | None:
    made = [stage.store for stage in sorted(host.stages, key=lambda stage: not stage.per_column)]
    # With one column, a nest as large as the rows may still read what was made for each column.
    per_column = volume(node.loops) != host.row.extent or isinstance(node, Reduce) or host.column.extent == 1
    if per_column and volume(node.loops) != volume(host.loops):
        return None
    if per_column and _starves_threads(host):
        return _TOO_FEW_ROWS
    if (link := _first_read(node, made)) is not None:
        if (solved := _solve(node.loops, *link)) is None:
            return None
        rewrite, free = solved
        spread = Rewriter(dict(zip(free, unflatten(host.column.index, extents_of(free)), strict=True)))
        if free and (volume(free) != host.column.extent or link[1].buffer.numel != host.row.extent):
            return None
        stores = [store.rewritten(rewrite).rewritten(spread) for store in node.all_stores]
    elif isinstance(node, Reduce) and volume(node.reduced) == host.column.extent:
        stores = [node.store.rewritten(natural_order(node, host.row, host.column))]
        if set(host.loads).isdisjoint(stores[0].value.loads):
            return None
    else:
        return None
    aligned = _aligned(stores, made, forward=False)
    if aligned is None:
        return None
    if isinstance(node, Map):
        host.stages += [Stage(store, per_column) for store in aligned]
        return host
    if host.column in aligned[0].position.variables or node.store.buffer.numel != host.row.extent:
        return None
    host.stages.append(Stage(aligned[0], False, node.reduction))
    return host


PASS = LoopPass("fuse-nodes", fuse_nodes, optional=True, fuses=True)
