"""Index arithmetic in 32 bits, the width of a GPU's registers, wherever that is known to be enough."""

from collections.abc import Callable, Sequence
from functools import reduce

from ..codegen.arithmetic import convert, operation
from ..codegen.emitter import Emitter
from ..codegen.limits import Limits
from ..codegen.writer import Value, names
from ..loops.index import Apply, Atom, Index, IndexLike, Lookup, Symbol, as_index, maximum, nonnegative
from .device import Refusal

# Leaves room for the padding of a last tile.
_HEADROOM = 2**24
_LARGEST = 2**31 - 1 - _HEADROOM
# A dynamic bound that is this large at its example is more likely a hash than a position.
_LARGEST_EXAMPLE = 2**28


def _growth(size: Index) -> int:
    """Of several sizes over the same symbols, the one that grows fastest overflows first."""
    return size.replace(lambda _: as_index(2**20)).example


class PositionEmitter(Emitter):
    counter_dtype = "i32"

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self._dynamic_bounds: dict[frozenset[Atom], list[Index]] = {}

    def require_narrow(self, size: Index) -> None:
        """Makes compiling, or else any call, fail unless `size` can be counted in 32 bits."""
        if size.static is None:
            symbols = frozenset(atom for atom in size.nested_atoms() if isinstance(atom, Symbol))
            self._dynamic_bounds.setdefault(symbols, []).append(size)
        elif size.static > _LARGEST:
            raise Refusal(f"it has {size.static} elements, and a GPU kernel can index {_LARGEST}")

    def pass_bounds(self) -> None:
        """The host checks that each scalar fits, so one that no code reads checks every bound."""
        largest = [max(dict.fromkeys(sizes), key=_growth) for sizes in self._dynamic_bounds.values()]
        if largest:
            self.scalar(reduce(maximum, largest) + _HEADROOM)

    def scalar(self, value: Index) -> Value:
        if value not in self._scalars:
            self._scalars.append(value)
        return Value(f"%scalar{self._scalars.index(value)}", "i32")

    def dtype_for(self, index: Index) -> str:
        """The type that holds every value of `index`."""
        if index.atom is not None and not isinstance(index.atom, Apply):
            return "i32"
        if index.bounds is None:
            return "i64"
        if any(abs(b.example) > (_LARGEST_EXAMPLE if b.static is None else _LARGEST) for b in index.bounds):
            return "i64"
        for bound in index.bounds:
            self.require_narrow(bound if bound.example >= 0 else -bound)
        return "i32"

    def index(self, index: IndexLike, vector_dtype: str = "i32") -> Value:
        """In `vector_dtype` whether or not it is a vector. Sums and products may wrap on the way."""
        index, dtype = as_index(index), vector_dtype
        if index.static is not None:
            return self.constant(index.static, dtype)
        parts = []
        for monomial, factor in sorted(index.terms.items(), key=lambda term: not term[0]):
            factors = [convert(self, self._evaluate(atom), dtype) for atom in monomial]
            if factor != 1 or not factors:
                factors.append(self.constant(factor, dtype))
            parts.append(self._chain("mul", factors))
        return self._chain("add", parts)

    def _chain(self, op: str, values: list[Value]) -> Value:
        ordered = sorted(values, key=lambda value: value.width is not None)
        return reduce(lambda a, b: operation(self, op, a, b), ordered)

    def _evaluate(self, atom: Atom) -> Value:
        if atom in self.known:
            return self.known[atom]
        if isinstance(atom, Symbol):
            return self.scalar(atom.index)
        if isinstance(atom, Lookup):
            below = operation(self, "min", self.value(atom.value), self.index(atom.extent - 1, "i64"))
            return convert(self, operation(self, "max", below, self.constant(0, "i64")), "i32")
        assert isinstance(atom, Apply), atom
        return self.known.setdefault(atom, self._apply(atom.function, *atom.operands))

    def _apply(self, function: str, left: Index, right: Index) -> Value:
        dtype = max(self.dtype_for(left), self.dtype_for(right))
        if function in ("min", "max"):
            return operation(self, function, self.index(left, dtype), self.index(right, dtype))
        a, b = self.alike(self.index(left, dtype), self.index(maximum(right, 1), dtype))

        def binary(name: str, x: Value, y: Value) -> Value:
            return self.pure(f"arith.{name} {x}, {y} : {x.type}", dtype, x.width)

        if nonnegative(left):
            return binary("divui" if function == "div" else "remui", a, b)
        # floor(a / b) = ~(~a / b) for a negative a.
        sign = binary("shrsi", a, self.constant(int(dtype[1:]) - 1, dtype, a.width))
        quotient = binary("xori", binary("divui", binary("xori", a, sign), b), sign)
        return quotient if function == "div" else binary("subi", a, binary("muli", quotient, b))

    def repeat_while(self, first: Value, body: Callable[[Value], tuple[Value, Value]]) -> None:
        """Runs `body`, which gives whether to go on and its own next argument, at least once."""
        inside, after, kind = Value(self.fresh(), first.dtype), self.fresh(), first.type
        self.line(f"{self.fresh()} = scf.while ({inside} = {first}) : ({kind}) -> {kind} {{")
        with self.scope():
            again, following = body(inside)
            self.line(f"scf.condition({again}) {following} : {kind}")
        self.line(f"}} do {{\n^bb0({after}: {kind}):\nscf.yield {after} : {kind}\n}}")

    def elements(self, value: Value) -> list[Value]:
        if value.width is None:
            return [value]
        scalar = Value("", value.dtype).type
        return [
            self.pure(f"vector.extract {value}[{n}] : {scalar} from {value.type}", value.dtype)
            for n in range(value.width)
        ]

    def from_elements(self, elements: Sequence[Value]) -> Value:
        if len(elements) == 1:
            return elements[0]
        vector = Value("", elements[0].dtype, len(elements))
        return self.pure(
            f"vector.from_elements {names(elements)} : {vector.type}", vector.dtype, vector.width
        )
