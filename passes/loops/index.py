"""Integer polynomials over loop variables and symbolic sizes, for shapes and addresses.

Division floors, as in Python, and divisors are positive. A simplification may rely on the range of a
variable, never on an address being in bounds: a padded read computes addresses that it does not use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from math import gcd, prod
from typing import Any, TypeAlias


class Atom:
    """A factor of a polynomial. Atoms with equal keys are equal."""

    key: str
    operands: tuple[Index, ...] = ()
    variables: frozenset[Var] = frozenset()
    is_size = False  # Fixed for a whole call: it depends on no loop variable and no tensor's data.

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @cached_property
    def index(self) -> Index:
        return Index({(self,): 1})


class Var(Atom):
    """A loop variable in [0, extent)."""

    def __init__(self, name: str, extent: IndexLike) -> None:
        self.name = name
        self.extent = as_index(extent)
        self.key = f"{name}<{self.extent.key}>"
        self.variables = frozenset({self})

    @cached_property
    def index(self) -> Index:
        return ZERO if self.extent == 1 else Index({(self,): 1})


class Symbol(Atom):
    """A size that is known at each call. Heuristics use its `example` value."""

    is_size = True

    def __init__(self, name: str, minimum: int = 1, example: int = 64) -> None:
        self.name = name
        # Equal indices and expressions are shared, and each was simplified knowing its symbols' minimums.
        self.key = f"{name}!{minimum}!{example}"
        self.minimum = minimum
        self.example = example


class Apply(Atom):
    """div, mod, min or max of two polynomials, left over after simplification."""

    def __init__(self, function: str, left: Index, right: Index) -> None:
        self.function = function
        self.operands = (left, right)
        self.key = f"{function}({left.key}, {right.key})"
        self.variables = left.variables | right.variables
        self.is_size = left.is_size and right.is_size


class Lookup(Atom):
    """An integer expression read from data, clamped to [0, extent)."""

    def __init__(self, value: Any, extent: Index) -> None:
        self.value = value
        self.extent = extent
        self.key = f"lookup({value.serial:012}, {extent.key})"
        self.variables = value.variables


Monomial: TypeAlias = tuple[Atom, ...]


def _monomial_key(monomial: Monomial) -> str:
    return monomial[0].key if len(monomial) == 1 else "*".join([atom.key for atom in monomial])


def _outline(monomial: Monomial) -> str:
    """The key without the serial numbers of lookups, which depend on the order in which they were made."""

    def of_atom(atom: Atom) -> str:
        if isinstance(atom, Apply):
            operands = [
                " + ".join(f"{c}*{_outline(m)}" for m, c in each.terms.items()) for each in atom.operands
            ]
            return f"{atom.function}({', '.join(operands)})" if "lookup(" in atom.key else atom.key
        return "lookup" if isinstance(atom, Lookup) else atom.key

    return "*".join(map(of_atom, monomial))


class Index:
    """An immutable sum of integer multiples of products of atoms."""

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        keyed = sorted([(_monomial_key(m), m, c) for m, c in terms.items() if c])
        self.key = " + ".join([f"{c}*{key}" if key else str(c) for key, _, c in keyed]) or "0"
        if self.key.count("lookup(") > 1:
            # Code is emitted in the order of the terms, so a program that was parsed must have the same.
            keyed.sort(key=lambda term: (_outline(term[1]), -term[2]))
        self.terms = {monomial: factor for _, monomial, factor in keyed}
        self.static: int | None = None if any(self.terms) else self.terms.get((), 0)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Index):
            return self.key == other.key
        return other is not None and self.static == other

    def __repr__(self) -> str:
        return self.key

    def __add__(self, other: IndexLike) -> Index:
        return self if other == 0 else total((self, other))

    __radd__ = __add__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: IndexLike) -> Index:
        return self + other * -1

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __mul__(self, other: IndexLike) -> Index:
        factor = other if isinstance(other, int) else other.static
        if factor is not None:
            return self if factor == 1 else Index({m: c * factor for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in as_index(other).terms.items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Index(terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: IndexLike) -> Index:
        return _divide(self, as_index(other))[0]

    def __mod__(self, other: IndexLike) -> Index:
        return _divide(self, as_index(other))[1]

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(dict.fromkeys(atom for monomial in self.terms for atom in monomial))

    @cached_property
    def atom(self) -> Atom | None:
        """The atom that this is exactly, if any."""
        return self.atoms[0] if len(self.atoms) == 1 and self.terms == {self.atoms: 1} else None

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset().union(*(atom.variables for atom in self.atoms))

    @cached_property
    def is_size(self) -> bool:
        return all(atom.is_size for atom in self.atoms)

    @cached_property
    def lookups(self) -> tuple[Lookup, ...]:
        return tuple(atom for atom in self.nested_atoms() if isinstance(atom, Lookup))

    def nested_atoms(self) -> Iterator[Atom]:
        for atom in self.atoms:
            yield atom
            for operand in atom.operands:
                yield from operand.nested_atoms()

    @cached_property
    def groups(self) -> dict[Monomial, Index]:
        """The terms by their varying part, each with a size as its coefficient."""
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for monomial, factor in self.terms.items():
            varying = tuple(atom for atom in monomial if not atom.is_size)
            groups.setdefault(varying, {})[tuple(atom for atom in monomial if atom.is_size)] = factor
        return {varying: Index(terms) for varying, terms in groups.items()}

    def stride(self, variable: Var) -> Index | None:
        """How much this grows when `variable` does by one; None if that is not fixed."""
        for varying in self.groups:
            if varying != (variable,) and any(variable in atom.variables for atom in varying):
                return None
        return self.groups.get((variable,), ZERO)

    @cached_property
    def example(self) -> int:
        """The value with every symbol at its example and every variable at zero."""
        return sum(c * prod(_example(atom) for atom in m) for m, c in self.terms.items())

    def replace(self, replacement: Callable[[Atom], Index | None]) -> Index:
        """Rebuilds this with the variables, symbols and lookups for which `replacement` has a value."""
        replaced: dict[Atom, Index] = {}
        for atom in self.atoms:
            if isinstance(atom, Apply):
                left, right = (operand.replace(replacement) for operand in atom.operands)
                if (left, right) != atom.operands:
                    replaced[atom] = _FUNCTIONS[atom.function](left, right)
            elif (new := replacement(atom)) is not None:
                replaced[atom] = new
        if not replaced:
            return self
        terms: dict[Monomial, int] = {}
        for monomial, factor in self.terms.items():
            expanded = {monomial: 1}
            if not replaced.keys().isdisjoint(monomial):
                expanded = product(replaced.get(atom, atom.index) for atom in monomial).terms
            for each, scale in expanded.items():
                terms[each] = terms.get(each, 0) + scale * factor
        return recombine(Index(terms))

    @property
    def is_linear(self) -> bool:
        """Whether it is a number plus multiples of loops of fixed extent, so that its bounds are reached."""
        return all(len(m) < 2 and all(isinstance(a, Var) and a.extent.static for a in m) for m in self.terms)

    @cached_property
    def bounds(self) -> tuple[Index, Index] | None:
        """The least and greatest value, as sizes."""
        if self.is_linear:
            reach = [c * (m[0].extent.example - 1) for m, c in self.terms.items() if m]  # type: ignore[attr-defined]
            base = self.terms.get((), 0)
            return _number(base + sum(r for r in reach if r < 0)), _number(
                base + sum(r for r in reach if r > 0)
            )
        lows, highs = [], []
        for varying, coefficient in self.groups.items():
            ranges = [_atom_bounds(atom) for atom in varying]
            known = [bounds for bounds in ranges if bounds is not None]
            if len(known) < len(ranges) or (len(known) > 1 and not all(nonnegative(b[0]) for b in known)):
                return None
            low, high = (product(bounds[side] for bounds in known) * coefficient for side in (0, 1))
            if varying and not nonnegative(coefficient):
                if not nonnegative(-coefficient):
                    return None
                low, high = high, low
            lows.append(low)
            highs.append(high)
        return total(lows), total(highs)


IndexLike: TypeAlias = Index | int
ZERO = Index({})
ONE = Index({(): 1})


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else _number(int(value))


@lru_cache(maxsize=4096)
def _number(value: int) -> Index:
    return Index({(): value})


def total(values: Iterable[IndexLike]) -> Index:
    terms: dict[Monomial, int] = {}
    for value in values:
        for monomial, factor in value.terms.items() if isinstance(value, Index) else (((), value),):
            terms[monomial] = terms.get(monomial, 0) + factor
    return Index(terms)


def product(values: Iterable[IndexLike]) -> Index:
    result = ONE
    for value in values:
        result = as_index(value) if result is ONE else result * value
    return result


def ceil_div(value: IndexLike, divisor: IndexLike) -> Index:
    return (as_index(value) + divisor - 1) // divisor


def minimum(left: IndexLike, right: IndexLike) -> Index:
    a, b = as_index(left), as_index(right)
    return a if nonnegative(b - a) else b if nonnegative(a - b) else Apply("min", a, b).index


def maximum(left: IndexLike, right: IndexLike) -> Index:
    a, b = as_index(left), as_index(right)
    return b if nonnegative(b - a) else a if nonnegative(a - b) else Apply("max", a, b).index


_FUNCTIONS: dict[str, Callable[[Index, Index], Index]] = {
    "div": Index.__floordiv__,
    "mod": Index.__mod__,
    "min": minimum,
    "max": maximum,
}


def _example(atom: Atom) -> int:
    if isinstance(atom, Apply):
        left, right = (operand.example for operand in atom.operands)
        if atom.function in ("div", "mod"):
            right = max(right, 1)
        return _FUNCTIONS[atom.function](as_index(left), as_index(right)).example
    return atom.example if isinstance(atom, Symbol) else 0


def _atom_bounds(atom: Atom) -> tuple[Index, Index] | None:
    if isinstance(atom, Var | Lookup):
        return ZERO, atom.extent - 1
    assert isinstance(atom, Apply)
    left, right = atom.operands
    if atom.function == "mod":
        return (ZERO, right - 1) if right.is_size else None
    if left.bounds is None or right.bounds is None or (atom.function == "div" and not right.is_size):
        return None
    if atom.function == "div":
        low, high = left.bounds
        whole = exact_quotient(high + 1, right)
        return low // right, high // right if whole is None else whole - 1
    function = _FUNCTIONS[atom.function]
    return function(left.bounds[0], right.bounds[0]), function(left.bounds[1], right.bounds[1])


def _least(size: Index) -> int | None:
    """A number that a size never falls below."""
    if size.static is not None:
        return size.static
    shifted = []
    for monomial, factor in size.terms.items():
        floors = [_least_of_atom(atom) for atom in monomial]
        if None in floors:
            return None
        # Each atom now stands for its own excess over its floor, which is not negative.
        shifted.append(product(a.index + (f or 0) for a, f in zip(monomial, floors, strict=True)) * factor)
    terms = total(shifted).terms
    return terms.get((), 0) if all(c > 0 for monomial, c in terms.items() if monomial) else None


def _least_of_atom(atom: Atom) -> int | None:
    if isinstance(atom, Symbol):
        return atom.minimum
    assert isinstance(atom, Apply)
    left, right = (_least(operand) for operand in atom.operands)
    if atom.function == "mod":
        return 0
    if atom.function == "max":
        return max((side for side in (left, right) if side is not None), default=None)
    if left is None or right is None:
        return None
    if atom.function == "min":
        return min(left, right)
    return left // right if atom.operands[1].static else min(left, 0)


def nonnegative(value: Index) -> bool:
    """True only if it is proven."""
    if value.static is not None:
        return value.static >= 0
    if not value.is_size:
        return value.bounds is not None and nonnegative(value.bounds[0])
    least = _least(value)
    return least is not None and least >= 0


def within(value: Index, extent: Index) -> bool:
    return nonnegative(value) and nonnegative(extent - 1 - value)


def exact_quotient(value: Index, divisor: Index) -> Index | None:
    """Polynomial long division; None if it leaves a remainder."""
    if divisor.static is not None:
        if divisor.static == 0 or any(factor % divisor.static for factor in value.terms.values()):
            return None
        return Index({m: c // divisor.static for m, c in value.terms.items()})

    def leading(index: Index) -> tuple[Monomial, int]:
        return min(index.terms.items(), key=lambda term: (-len(term[0]), [atom.key for atom in term[0]]))

    quotient = ZERO
    head, head_factor = leading(divisor)
    while value.terms:
        monomial, factor = leading(value)
        rest = list(monomial)
        for atom in head:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % head_factor:
            return None
        step = Index({tuple(rest): factor // head_factor})
        quotient, value = quotient + step, value - step * divisor
    return quotient


def _separate(value: Index, divisor: Index) -> tuple[Index, Index]:
    """(whole, rest) with value = whole * divisor + rest, by taking the terms that divide exactly."""
    wholes, rests = [], []
    for varying, coefficient in value.groups.items():
        part = Index({varying: 1})
        if (whole := exact_quotient(coefficient, divisor)) is not None:
            wholes.append(whole * part)
        elif not varying and divisor.static:
            wholes.append(Index({m: c // divisor.static for m, c in coefficient.terms.items() if not m}))
            rests.append(coefficient - wholes[-1] * divisor)
        else:
            rests.append(coefficient * part)
    return total(wholes), total(rests)


# Each stage of a kernel, and each repeated layer, divides the same few indices again.
@lru_cache(maxsize=4096)
def _divide(value: Index, divisor: Index) -> tuple[Index, Index]:
    if divisor == 1:
        return value, ZERO
    if value.static is not None and divisor.static:
        return _number(value.static // divisor.static), _number(value.static % divisor.static)
    if divisor == 0:  # Only an empty tensor has such a stride, and it has no element to address.
        return ZERO, ZERO
    whole, rest = _separate(value, divisor)
    if rest == 0 or within(rest, divisor):
        return whole, rest
    for coefficient in sorted(rest.groups.values(), key=lambda c: -abs(c.example)):
        unit = coefficient
        if coefficient.static and divisor.static:
            unit = as_index(gcd(coefficient.static, divisor.static))
        remaining = exact_quotient(divisor, unit)
        if remaining is None or unit == 1 or not nonnegative(unit):
            continue
        high, low = _separate(rest, unit)
        if low == 0 or within(low, unit):
            quotient, remainder = _divide(high, remaining)
            return whole + quotient, remainder * unit + low
    remainder = Apply("mod", rest, divisor).index
    if isinstance(inner := rest.atom, Apply):
        base, modulus = inner.operands
        if inner.function == "div":
            return whole + base // (modulus * divisor), remainder
        if inner.function == "mod" and (digits := exact_quotient(modulus, divisor)) is not None:
            quotient, remainder = _divide(base, divisor)
            return whole + quotient % digits, remainder
    return whole + Apply("div", rest, divisor).index, remainder


def recombine(value: Index) -> Index:
    """Undoes the splitting of a number into digits: (x // a) * a + x % a -> x."""

    def divisions(index: Index) -> int:
        return sum(isinstance(atom, Apply) and not atom.is_size for atom in index.nested_atoms())

    if (count := divisions(value)) < 2:
        return value
    for varying, coefficient in value.groups.items():
        if len(varying) == 1 and isinstance(digit := varying[0], Apply) and digit.function == "mod":
            base, modulus = digit.operands
            expanded = value + (base - base // modulus * modulus - digit.index) * coefficient
            if divisions(expanded) < count:
                return recombine(expanded)
    return value


def flatten(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return recombine(flat)


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    indices = []
    outermost = next((axis for axis, size in enumerate(shape) if size != 1), len(shape))
    for axis in reversed(range(len(shape))):
        flat, digit = (ZERO, flat) if axis == outermost else _divide(flat, shape[axis])
        indices.append(digit)
    return tuple(reversed(indices))
