"""Emits index polynomials, for kernels and for the host program."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from ..loops.index import Apply, Atom, Index, IndexLike, Var, as_index, maximum, nonnegative
from .arithmetic import convert, operation
from .writer import Value, Writer


class IndexWriter(Writer):
    def leaf(self, atom: Atom) -> Value:
        """The value of an atom that is not bound in `known`."""
        raise KeyError(atom)

    def index(self, index: IndexLike, vector_dtype: str = "i64") -> Value:
        """A scalar of type index or, if it differs between lanes, a vector of `vector_dtype`."""
        index = as_index(index)
        if index.static is not None:
            return self.constant(index.static)
        # The constant comes last, so that neighbouring addresses share everything before it.
        terms = sorted(index.terms.items(), key=lambda term: not term[0])
        parts = [
            self._combine("mul", [self._atom(atom, vector_dtype) for atom in monomial], vector_dtype, factor)
            for monomial, factor in terms
        ]
        return self._combine("add", parts, vector_dtype)

    def _combine(self, op: str, values: list[Value], vector_dtype: str, factor: int = 1) -> Value:
        if factor != 1 or not values:
            values = [*values, self.constant(factor)]
        ordered = sorted(values, key=lambda value: value.width is not None)
        return reduce(lambda a, b: operation(self, op, *self._matched(a, b, vector_dtype)), ordered)

    def _matched(self, a: Value, b: Value, vector_dtype: str) -> list[Value]:
        if a.width is None and b.width is None:
            return [a, b]
        return self.alike(convert(self, a, vector_dtype), convert(self, b, vector_dtype))

    def _atom(self, atom: Atom, vector_dtype: str) -> Value:
        if not isinstance(atom, Apply):
            value = self.known[atom] if atom in self.known else self.leaf(atom)
            return convert(self, value, vector_dtype if value.width else "index")
        left, right = atom.operands
        if atom.function in ("div", "mod"):
            right = maximum(right, 1)  # Code that an empty loop never reaches may still be hoisted out.
        a, b = self._matched(self.index(left, vector_dtype), self.index(right, vector_dtype), vector_dtype)
        if atom.function in ("min", "max"):
            return operation(self, atom.function, a, b)

        def binary(name: str, x: Value) -> Value:
            return self.pure(f"arith.{name} {x}, {b} : {x.type}", x.dtype, x.width)

        if nonnegative(left):
            return binary("divui" if atom.function == "div" else "remui", a)
        # floor(a / b) = ~(~a / b) for a negative a.
        sign = self.select(operation(self, "lt", a, self.constant(0, a.dtype)), *self._signs(a.dtype))
        quotient = operation(self, "xor", binary("divui", operation(self, "xor", a, sign)), sign)
        return quotient if atom.function == "div" else operation(self, "sub", a, binary("muli", quotient))

    def _signs(self, dtype: str) -> list[Value]:
        return [self.constant(-1, dtype), self.constant(0, dtype)]

    def fold(
        self,
        variable: Var,
        carried: Sequence[Value],
        body: Callable[[list[Value]], Sequence[Value]],
        start: IndexLike = 0,
        stop: IndexLike | None = None,
    ) -> list[Value]:
        """A loop that carries values. `start` and `stop` narrow the variable's range."""
        first, end = as_index(start), variable.extent if stop is None else as_index(stop)
        if (end - first).static == 0:
            return list(carried)

        def bound(counter: Value, values: list[Value]) -> Sequence[Value]:
            self.known[variable] = counter
            return body(values)

        if (end - first).static == 1:
            with self.scope():  # Another fold may give the variable its next value.
                return list(bound(self.index(first), list(carried)))
        return self.for_range(self.index(first), self.index(end), carried, bound)

    @contextmanager
    def loop(self, variable: Var, start: IndexLike = 0, stop: IndexLike | None = None) -> Iterator[None]:
        counter = Value(self.fresh(), "index")
        first, end = self.index(start), self.index(variable.extent if stop is None else stop)
        self.line(f"scf.for {counter} = {first} to {end} step {self.constant(1)} {{")
        with self.scope():
            self.known[variable] = counter
            yield
        self.line("}")

    @contextmanager
    def when(self, test: Value) -> Iterator[None]:
        self.line(f"scf.if {test} {{")
        with self.scope():
            yield
        self.line("}")

    def variable(self, name: str, extent: IndexLike) -> Var:
        """A variable that is no other."""
        return Var(f"{name}{self.fresh()}", extent)

    def let(self, name: str, value: IndexLike, extent: IndexLike) -> Index:
        """A variable that stands for `value`, which the caller promises is in [0, extent)."""
        value = as_index(value)
        if value.static is not None:
            return value
        variable = self.variable(name, extent)
        self.known[variable] = self.index(value)
        return variable.index
