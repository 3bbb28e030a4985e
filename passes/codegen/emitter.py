"""Emits expressions, loads and stores inside one kernel, on scalars or on the lanes of a vector."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..loops import dtypes, halves
from ..loops.buffer import Buffer
from ..loops.expr import TRUE, Expr, nonneg, slot
from ..loops.functions import EXPANSIONS, combine
from ..loops.index import ZERO, Atom, Index, IndexLike, Lookup, Symbol, Var, as_index, maximum, minimum
from ..loops.nodes import Store
from .arithmetic import convert, operation, reinterpret
from .backend import Kernel
from .indices import IndexWriter
from .limits import Limits, require_within
from .writer import Value, element_type, mlir_type


@dataclass(frozen=True)
class Lanes:
    lane: Var
    width: int
    mask: Value | None = None  # The lanes that may touch memory; None is all.
    guarded: bool = False  # Whether the mask may be empty.


class Emitter(IndexWriter):
    """Targets differ in the class attributes and in `stored_dtype`, `read` and `write`."""

    binding_space = ""
    private_space = ""
    native_halves: tuple[str, ...] = ("f16",)

    def __init__(self, limits: Limits) -> None:
        super().__init__()
        self.limits = limits
        self.lanes: Lanes | None = None
        self._memrefs: dict[Buffer, tuple[str, str]] = {}
        self._bound: list[Buffer] = []
        self._written: set[Buffer] = set()
        self._scalars: list[Index] = []

    def finish(self, kind: str, grid: Sequence[Index], attributes: str) -> Kernel:
        table = self._read_scalars_from_table() if len(self._scalars) > self.limits.scalars else None
        require_within(len(self._bound), self.limits.bindings, "bindings")
        parameters = [f"%binding{n}: !stream.binding" for n in range(len(self._bound))]
        parameters += [] if table else [f"%scalar{n}: i32" for n in range(len(self._scalars))]
        source = f"({', '.join(parameters)}) attributes {{{attributes}}} {{\n{self.text}\nreturn\n}}"
        written = frozenset(self._written)
        return Kernel(kind, source, (*self._bound,), written, (*self._scalars,), (*grid,), table)

    def _read_scalars_from_table(self) -> Buffer:
        """Defines them ahead of all that has been written."""
        table = Buffer((as_index(len(self._scalars)),), "i32")
        with self.preamble():
            for n in range(len(self._scalars)):
                self.line(f"%scalar{n} = arith.bitcast {self.read(table, as_index(n))} : i32 to i32")
        return table

    def scalar(self, value: Index) -> Value:
        """A value that the host passes at each launch, so that the kernel's text does not hold it."""
        if value not in self._scalars:
            self._scalars.append(value)
        return self.early(f"arith.index_cast %scalar{self._scalars.index(value)} : i32 to index", "index")

    def leaf(self, atom: Atom) -> Value:
        if isinstance(atom, Symbol):
            return self.scalar(atom.index)
        if not isinstance(atom, Lookup):
            raise KeyError(atom)
        last = convert(self, self.index(atom.extent - 1), "i64")
        return operation(
            self, "max", operation(self, "min", self.value(atom.value), last), self.constant(0, "i64")
        )

    def stored_dtype(self, dtype: str) -> str:
        return "u8" if dtype == "bool" else "u16" if self._is_emulated(dtype) else dtype

    def _is_emulated(self, dtype: str) -> bool:
        return dtypes.is_half(dtype) and dtype not in self.native_halves

    def allocate(self, buffer: Buffer) -> tuple[str, str]:
        """Private memory for a buffer whose role is local."""
        element = element_type(self.stored_dtype(buffer.dtype))
        name, memref = self.fresh(), f"memref<{buffer.numel.static}x{element}{self.private_space}>"
        self.prologue.append(f"{name} = memref.alloc() alignment = 64 : {memref}")
        return name, memref

    def memref(self, buffer: Buffer) -> tuple[str, str]:
        """The name and type of a buffer's memory, which is always flat."""
        buffer = buffer.storage
        if buffer in self._memrefs:
            return self._memrefs[buffer]
        if buffer.role == "local":
            return self._memrefs.setdefault(buffer, self.allocate(buffer))
        element = element_type(self.stored_dtype(buffer.dtype))
        memref = f"memref<{buffer.numel.static or '?'}x{element}{self.binding_space}>"
        length = "" if buffer.numel.static else f"{{{self.scalar(minimum(buffer.numel, 2**31 - 1))}}}"
        binding = f"%binding{len(self._bound)}[{self.constant(0)}]"
        name = self.early(
            f"stream.binding.subspan {binding} : !stream.binding -> {memref}{length}", "index"
        ).name
        self._bound.append(buffer)
        return self._memrefs.setdefault(buffer, (name, memref))

    def value(self, expr: Expr) -> Value:
        if expr not in self.known:
            value = self._compute(expr)
            self.known[expr] = Value(value.name, expr.dtype, value.width)
        return self.known[expr]

    def wrap(self, value: Value) -> Expr:
        """An expression that stands for a value, for as long as that is in scope."""
        placeholder = slot(f"{value.name}:{value.dtype}", value.dtype)
        self.known[placeholder] = value
        return placeholder

    def combine(self, reduction: str, a: Value, b: Value) -> Value:
        return self.value(combine(reduction, self.wrap(a), self.wrap(b)))

    def _compute(self, expr: Expr) -> Value:
        match expr.op:
            case "const":
                return self.constant(expr.detail, expr.dtype)
            case "load":
                return self.load(expr.buffer, expr.address)
            case "index":
                return convert(self, self.index(expr.indices[0]), "i64")
            case "nonneg":
                position = self.index(expr.indices[0], _narrowest(expr.indices[0]))
                return operation(self, "le", self.constant(0, position.dtype), position)
            case "guarded":
                return self._guarded(*expr.args)
            case name if name in EXPANSIONS:
                return self.value(EXPANSIONS[name](*(self.wrap(self.value(arg)) for arg in expr.args)))
        args = [self.value(arg) for arg in expr.args]
        match expr.op:
            case "select":
                return self.select(*args)
            case "cast":
                return convert(self, args[0], expr.dtype)
            case "bitcast":
                return reinterpret(self, args[0], expr.dtype)
            case "round_to":
                return self.decode(self.encode(args[0], expr.detail), expr.detail)
        return operation(self, expr.op, *args)

    def _guarded(self, test: Expr, yes: Expr, no: Expr) -> Value:
        taken, lanes = self.value(test), self.lanes
        if lanes is None or taken.width is None:
            return self.branch(taken, lambda: [self.value(yes)], lambda: [self.value(no)])[0]
        sides = []
        for side, mask in ((yes, taken), (no, self.value(~test))):
            active = mask if lanes.mask is None else operation(self, "and", lanes.mask, mask)
            self.lanes = replace(lanes, mask=active, guarded=True)
            with self.scope():
                sides.append(self.value(side))
        self.lanes = lanes
        return self.select(taken, *sides)

    def decode(self, stored: Value, dtype: str) -> Value:
        if dtype == "bool":
            return operation(self, "ne", stored, self.constant(0, stored.dtype))
        if self._is_emulated(dtype):
            return self.value(halves.widen(self.wrap(convert(self, stored, "u32")), dtype))
        return convert(self, stored, dtypes.computed(dtype))

    def encode(self, value: Value, dtype: str) -> Value:
        if self._is_emulated(dtype):
            value = self.value(halves.narrow(self.wrap(value), dtype))
        return convert(self, value, self.stored_dtype(dtype))

    def load(self, buffer: Buffer, address: Index) -> Value:
        return self.decode(self.read(buffer, address), buffer.dtype)

    def store(self, buffer: Buffer, address: Index, value: Value) -> None:
        self._written.add(buffer.storage)
        self.write(buffer, address, self.encode(value, buffer.dtype))

    def stored(self, stores: Sequence[Store]) -> list[Value]:
        """Their values, without a rounding that storing them will do."""
        return [
            self.value(
                s.value.args[0] if s.value.op == "round_to" and s.value.detail == s.buffer.dtype else s.value
            )
            for s in stores
        ]

    def store_all(self, stores: Sequence[Store]) -> None:
        """Computes every value before storing any, as an update in place needs."""
        for store, value in zip(stores, self.stored(stores), strict=True):
            self.store(store.buffer, store.address, value)

    def _access(self, buffer: Buffer, address: Index) -> tuple[str, str, Value | None, bool]:
        """The subscripted memref, its type, per-lane offsets if it is scattered, and if it is a vector."""
        name, memref = self.memref(buffer)
        lanes = self.lanes
        if lanes is None or lanes.lane not in address.variables:
            if lanes is not None and lanes.guarded:
                address = maximum(minimum(address, buffer.numel - 1), 0)
            position = self.index(address)
            if position.width is not None:  # A lookup by the result of a reduction, which is still a vector.
                if lanes is not None:
                    return f"{name}[{self.constant(0)}]", memref, position, True
                position = convert(self, self.first_lane(position), "index")
            return f"{name}[{position}]", memref, None, False
        varying = Index({m: c for m, c in address.terms.items() if any(lanes.lane in a.variables for a in m)})
        start = self.index(address - varying)
        if start.width is not None:  # Likewise, or by the result of a product.
            return f"{name}[{self.constant(0)}]", memref, self.index(address), True
        base = f"{name}[{start}]"
        if varying == lanes.lane.index:
            return base, memref, None, True
        offsets = self.index(varying, _narrowest(varying))
        if offsets.width is None:  # A lookup that is the same in every lane.
            offsets = self.broadcast(convert(self, offsets, "i64"), lanes.width)
        return base, memref, offsets, True

    def read(self, buffer: Buffer, address: Index) -> Value:
        place, memref, offsets, is_vector = self._access(buffer, address)
        dtype, lanes = self.stored_dtype(buffer.dtype), self.lanes
        if not is_vector or lanes is None:
            return self.op(f"memref.load {place} : {memref}", dtype)
        vector = mlir_type(dtype, lanes.width)
        if offsets is None and lanes.mask is None:
            return self.op(f"vector.load {place} : {memref}, {vector}", dtype, lanes.width)
        mask, zeros = (
            lanes.mask or self.constant(1, "bool", lanes.width),
            self.constant(0, dtype, lanes.width),
        )
        rest = f"{mask.type}, {vector} into {vector}"
        if offsets is None:
            return self.op(
                f"vector.maskedload {place}, {mask}, {zeros} : {memref}, {rest}", dtype, lanes.width
            )
        text = f"vector.gather {place} [{offsets}], {mask}, {zeros} : {memref}, {offsets.type}, {rest}"
        return self.op(text, dtype, lanes.width)

    def write(self, buffer: Buffer, address: Index, stored: Value) -> None:
        place, memref, offsets, is_vector = self._access(buffer, address)
        lanes = self.lanes
        if not is_vector or lanes is None:
            self.line(f"memref.store {self.first_lane(stored)}, {place} : {memref}")
            return
        stored = self.broadcast(stored, lanes.width)
        mask = lanes.mask or self.constant(1, "bool", lanes.width)
        if offsets is not None:
            types = f"{memref}, {offsets.type}, {mask.type}, {stored.type}"
            self.line(f"vector.scatter {place} [{offsets}], {mask}, {stored} : {types}")
        elif lanes.mask is None:
            self.line(f"vector.store {stored}, {place} : {memref}, {stored.type}")
        else:
            self.line(f"vector.maskedstore {place}, {mask}, {stored} : {memref}, {mask.type}, {stored.type}")

    @contextmanager
    def vector(self, width: int, active: IndexLike | None = None) -> Iterator[Index]:
        """Works on `width` lanes, of which the first `active` (at least one) count. Yields the lane."""
        count = as_index(width if active is None else active)
        lane = self.variable("lane", count.static or width)
        numbers = self.early(
            f"arith.constant dense<{list(range(width))}> : vector<{width}xi32>", "i32", width
        )
        outer = self.lanes
        with self.scope():
            self.known[lane] = numbers
            limit = None if count == width else convert(self, self.index(count), "i32")
            self.lanes = Lanes(lane, width, limit and operation(self, "lt", numbers, limit))
            yield lane.index
        self.lanes = outer

    def vector_fold(
        self,
        extent: Index,
        width: int,
        carried: Sequence[Value],
        body: Callable[[Index, list[Value]], Sequence[Value]],
        start: IndexLike = ZERO,
        stop: IndexLike | None = None,
    ) -> list[Value]:
        """Runs `body` on each vector of positions below `extent`; `start` and `stop` count vectors.

        Lanes beyond the end keep their carried values.
        """
        whole, rest = extent // width, extent % width
        step = self.variable("step", whole)

        def full(values: list[Value]) -> Sequence[Value]:
            with self.vector(width) as lane:
                return body(step.index * width + lane, values)

        def partial() -> Sequence[Value]:
            with self.vector(width, rest) as lane:
                updated = body(whole * width + lane, results)
                assert self.lanes is not None and self.lanes.mask is not None
                return [
                    self.select(self.lanes.mask, new, old) for new, old in zip(updated, results, strict=True)
                ]

        end = whole if stop is None else minimum(stop, whole)
        results = list(carried) if whole == 0 else self.fold(step, carried, full, start, end)
        if rest == 0:
            return results
        needed = nonneg(rest - 1) & (
            TRUE if stop is None else nonneg(stop - whole - 1) & nonneg(whole - start)
        )
        return (
            list(partial()) if needed is TRUE else self.branch(self.value(needed), partial, lambda: results)
        )


def _narrowest(index: Index) -> str:
    """32-bit lanes divide and gather faster, where every intermediate is known to fit."""
    parts = [index, *(operand for atom in index.nested_atoms() for operand in atom.operands)]
    limits = [bound.static for part in parts for bound in part.bounds or [None, None] if bound is not None]
    fits = len(limits) == 2 * len(parts) and all(limit is not None and abs(limit) < 2**30 for limit in limits)
    return "i32" if fits else "i64"
