"""Indices and scalar expressions as infix text.

What is shared or long gets a line and a name of its own, so the text grows only as the graph does.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import dtypes
from ..buffer import Buffer
from ..expr import Expr, const, walk
from ..index import Apply, Atom, Index, Lookup, Monomial

_COMPARISON, _OR, _XOR, _AND, _SUM, _PRODUCT, _SIGN, _ATOM = range(8)
_INFIX = {
    **{"eq": ("==", _COMPARISON), "ne": ("!=", _COMPARISON), "lt": ("<", _COMPARISON)},
    **{"le": ("<=", _COMPARISON), "or": ("|", _OR), "xor": ("^", _XOR), "and": ("&", _AND)},
    **{"add": ("+", _SUM), "sub": ("-", _SUM), "mul": ("*", _PRODUCT), "div": ("/", _PRODUCT)},
}
_LONGEST_OPERAND = 48


class _Text(NamedTuple):
    text: str
    binding: int = _ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def _infix(left: _Text, sign: str, right: _Text, binding: int) -> _Text:
    # Python would chain two comparisons.
    first = left.within(binding + (binding == _COMPARISON))
    return _Text(f"{first} {sign} {right.within(binding + 1)}", binding)


def _call(function: str, operands: Iterable[_Text]) -> _Text:
    return _Text(f"{function}({', '.join(operand.text for operand in operands)})")


def number(value: float, dtype: str) -> str:
    """The shortest text that gives the same constant."""
    if dtype == "bool":
        return str(bool(value))
    if dtypes.computed(dtype) == "f32" and math.isfinite(value):
        short = float(str(np.float32(value)))
        return repr(short if const(short, "f32").detail == value else value)
    return repr(value)


class ExpressionPrinter:
    """For the expressions of one node, which are `roots`. Each definition goes to `define` before its use.

    Without `define`, it prints only sizes, and names nothing.
    """

    def __init__(
        self,
        buffers: Mapping[Buffer, str],
        atoms: Mapping[Atom, str],
        roots: Sequence[Expr] = (),
        define: Callable[[str], None] | None = None,
    ) -> None:
        self._buffers, self._atoms, self._define = buffers, atoms, define
        self._uses = Counter([*roots, *(child for expr in walk(roots) for child in expr.children)])
        self._names: dict[Expr | Atom, _Text] = {}

    def expr(self, expr: Expr, bare: bool = False) -> str:
        """`bare` says that the place implies the type of a constant."""
        return self._operand(expr, bare, longest=math.inf).text

    def index(self, index: Index) -> str:
        return self._index(index).text

    def subscripted(self, name: str, indices: Sequence[Index]) -> str:
        return f"{name}[{', '.join([self.index(index) for index in indices]) or '()'}]"

    def _named(self, value: Expr | Atom, text: _Text) -> _Text:
        if self._define is None:
            return text
        name = self._names[value] = _Text(f"v{len(self._names)}")
        self._define(f"{name.text} = {text.text}")
        return name

    def _operand(self, expr: Expr, bare: bool = False, longest: float = _LONGEST_OPERAND) -> _Text:
        if expr.op == "const":
            text = number(expr.detail, expr.dtype)
            if bare or expr.dtype == "bool":
                return _Text(text, _SIGN if text[0] == "-" else _ATOM)
            return _Text(f"{expr.dtype}({text})")
        if expr.op == "slot":
            return _Text(expr.detail)
        if expr in self._names:
            return self._names[expr]
        spelt = self._operation(expr)
        return self._named(expr, spelt) if self._uses[expr] > 1 or len(spelt.text) > longest else spelt

    def _alike(self, operands: Sequence[Expr]) -> list[_Text]:
        """One operand shows the type that all of them have."""
        typed = next((n for n, operand in enumerate(operands) if operand.op != "const"), 0)
        return [self._operand(operand, bare=n != typed) for n, operand in enumerate(operands)]

    def _operation(self, expr: Expr) -> _Text:
        match expr.op:
            case "load":
                return _Text(self.subscripted(self._buffers[expr.buffer], expr.indices))
            case "index":
                return _call("index", [self._index(expr.indices[0])])
            case "nonneg":
                return self._inequality(expr.indices[0])
            case "select" | "guarded":
                return _call(expr.op, [self._operand(expr.args[0]), *self._alike(expr.args[1:])])
        operands = self._alike(expr.args)
        match expr.op:
            case "cast" | "round_to":
                return _call(expr.detail or expr.dtype, operands)
            case "bitcast":
                return _call("bitcast", [*operands, _Text(expr.dtype)])
            case "neg":
                return _Text(f"-{operands[0].within(_ATOM)}", _SIGN)
            case op if op in _INFIX:
                return _infix(operands[0], _INFIX[op][0], operands[1], _INFIX[op][1])
        return _call(expr.op, operands)

    def _inequality(self, index: Index) -> _Text:
        above = Index({monomial: factor for monomial, factor in index.terms.items() if factor > 0})
        high, low = self._index(above), self._index(above - index)
        return _infix(low, "<=", high, _COMPARISON) if above.is_size else _infix(high, ">=", low, _COMPARISON)

    def _index(self, index: Index) -> _Text:
        if index.static is not None:
            return _Text(str(index.static), _SIGN if index.static < 0 else _ATOM)
        (monomial, factor), *rest = sorted(index.terms.items(), key=lambda term: (term[1] < 0, not term[0]))
        total = self._term(monomial, factor)
        for monomial, factor in rest:
            total = _infix(total, "-" if factor < 0 else "+", self._term(monomial, abs(factor)), _SUM)
        return total

    def _term(self, monomial: Monomial, factor: int) -> _Text:
        factors = [self._atom(atom) for atom in monomial]
        if factor == -1 and factors:
            factors[0] = _Text(f"-{factors[0].within(_ATOM)}", _SIGN)
        elif factor != 1 or not factors:
            factors.insert(0, _Text(str(factor), _SIGN))
        if len(factors) == 1:
            return factors[0]
        return _Text(" * ".join([each.within(_SIGN) for each in factors]), _PRODUCT)

    def _atom(self, atom: Atom) -> _Text:
        if atom in self._names:
            return self._names[atom]
        if isinstance(atom, Lookup):
            text = _call("lookup", [self._operand(atom.value), self._index(atom.extent)])
        elif isinstance(atom, Apply):
            left, right = self._index(atom.operands[0]), self._index(atom.operands[1])
            sign = {"div": "//", "mod": "%"}.get(atom.function)
            text = _infix(left, sign, right, _PRODUCT) if sign else _call(atom.function, [left, right])
        else:
            return _Text(self._atoms[atom])
        return self._named(atom, text) if len(text.text) > _LONGEST_OPERAND else text
