"""Writes MLIR as text, with structured control flow and a cache of the values in scope.

Text, because equal kernels are then found by comparing strings, and only one is parsed and compiled.
"""

import struct
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ..loops import dtypes


def element_type(dtype: str) -> str:
    if dtype == "index" or dtype.startswith("!") or dtypes.is_float(dtype):
        return dtype
    return "i1" if dtype == "bool" else f"i{dtype[1:]}"


def mlir_type(dtype: str, width: int | None = None) -> str:
    return element_type(dtype) if width is None else f"vector<{width}x{element_type(dtype)}>"


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    width: int | None = None  # None for a scalar.

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return mlir_type(self.dtype, self.width)


def _literal(number: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if number else "false"
    if dtypes.is_float(dtype):
        return "0x" + struct.pack({"f16": ">e", "f32": ">f", "f64": ">d"}[dtype], number).hex().upper()
    bits = 64 if dtype == "index" else dtypes.bits(dtype)
    return str((int(number) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


class Writer:
    counter_dtype = "index"

    def __init__(self) -> None:
        self.prologue: list[str] = []  # Dominates every line: constants, bindings and private memory.
        self.lines: list[str] = []
        self.known: ChainMap[Any, Value] = ChainMap()
        self._constants: dict[str, Value] = {}
        self._count = 0

    @property
    def text(self) -> str:
        return "\n".join((*self.prologue, *self.lines))

    def fresh(self) -> str:
        self._count += 1
        return f"%v{self._count}"

    def line(self, text: str) -> None:
        self.lines.append(text)

    def op(self, text: str, dtype: str, width: int | None = None) -> Value:
        value = Value(self.fresh(), dtype, width)
        self.lines.append(f"{value} = {text}")
        return value

    def pure(self, text: str, dtype: str, width: int | None = None) -> Value:
        """An operation with no effect, which is written once for as long as it stays in scope."""
        if text not in self.known:
            self.known[text] = self.op(text, dtype, width)
        # MLIR's integers have no sign, so the same text may have been written for another dtype.
        return Value(self.known[text].name, dtype, width)

    def early(self, text: str, dtype: str, width: int | None = None) -> Value:
        """An operation in the prologue, written once."""
        if text not in self._constants:
            self._constants[text] = Value(self.fresh(), dtype, width)
            self.prologue.append(f"{self._constants[text]} = {text}")
        return Value(self._constants[text].name, dtype, width)

    def constant(self, number: float, dtype: str = "index", width: int | None = None) -> Value:
        literal = _literal(number, dtype)
        if width is not None:
            literal = f"dense<{literal}>"
        suffix = "" if (dtype, width) == ("bool", None) else f" : {mlir_type(dtype, width)}"
        return self.early(f"arith.constant {literal}{suffix}", dtype, width)

    def broadcast(self, value: Value, width: int | None) -> Value:
        if value.width == width:
            return value
        assert value.width is None
        text = f"vector.broadcast {value} : {value.type} to {mlir_type(value.dtype, width)}"
        return self.pure(text, value.dtype, width)

    def alike(self, *values: Value) -> list[Value]:
        """All as vectors, if any is one."""
        width = next((value.width for value in values if value.width), None)
        return [self.broadcast(value, width) for value in values]

    def select(self, test: Value, yes: Value, no: Value) -> Value:
        test, yes, no = self.alike(test, yes, no)
        typed = f"{test.type}, {yes.type}" if test.width else yes.type
        return self.pure(f"arith.select {test}, {yes}, {no} : {typed}", yes.dtype, yes.width)

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        text = f"vector.shuffle {left}, {right} {list(lanes)} : {left.type}, {right.type}"
        return self.pure(text, left.dtype, len(lanes))

    def first_lane(self, value: Value) -> Value:
        if value.width is None:
            return value
        return self.pure(
            f"vector.extract {value}[0] : {mlir_type(value.dtype)} from {value.type}", value.dtype
        )

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextmanager
    def preamble(self) -> Iterator[None]:
        """Writes ahead of the prologue, where nothing that has been written is in scope."""
        saved = self.prologue, self.lines, self.known, self._constants
        self.prologue, self.lines, self.known, self._constants = [], [], ChainMap(), {}
        yield
        written = [*self.prologue, *self.lines]
        self.prologue, self.lines, self.known, self._constants = saved
        self.prologue[:0] = written

    def _results(self, like: Sequence[Value]) -> tuple[str, list[Value]]:
        name = self.fresh()
        results = [
            Value(f"{name}#{position}", value.dtype, value.width) for position, value in enumerate(like)
        ]
        return f"{name}:{len(like)} = " if like else "", results

    def _yield(self, values: Sequence[Value], like: Sequence[Value]) -> None:
        if like:
            values = [self.broadcast(value, each.width) for value, each in zip(values, like, strict=True)]
            self.line(f"scf.yield {names(values)} : {types(values)}")

    def for_range(
        self,
        start: Value,
        stop: Value,
        carried: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
    ) -> list[Value]:
        counter = Value(self.fresh(), self.counter_dtype)
        inside = [Value(self.fresh(), value.dtype, value.width) for value in carried]
        assigned, results = self._results(carried)
        pairs = ", ".join(f"{new} = {old}" for new, old in zip(inside, carried, strict=True))
        suffix = f" iter_args({pairs}) -> ({types(carried)})" if carried else ""
        step = self.constant(1, counter.dtype)
        self.line(f"{assigned}scf.for {counter} = {start} to {stop} step {step}{suffix} : {counter.type} {{")
        with self.scope():
            self._yield(body(counter, inside), carried)
        self.line("}")
        return results

    def branch(
        self, test: Value, yes: Callable[[], Sequence[Value]], no: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Runs one side. A result is a vector if either side's is."""
        outer, sides = self.lines, []
        for side in (yes, no):
            self.lines = []
            with self.scope():
                sides.append((self.lines, side()))
        like = [
            max(pair, key=lambda value: value.width or 0)
            for pair in zip(sides[0][1], sides[1][1], strict=True)
        ]
        assigned, results = self._results(like)
        self.lines = outer
        self.line(f"{assigned}scf.if {test}{f' -> ({types(like)})' if like else ''} {{")
        for (lines, values), end in zip(sides, ("} else {", "}"), strict=True):
            self.lines += lines
            with self.scope():
                self._yield(values, like)
            self.line(end)
        return results
