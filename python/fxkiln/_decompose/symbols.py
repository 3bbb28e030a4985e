"""The symbols of one trace, on PyTorch's ShapeEnv, and what the trace came to assume about them.

Symbols range down to 1, not to PyTorch's usual 2, so every decision that would differ at size 1
leaves a guard, and so a constraint in the signature.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._guards import ShapeGuard
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from .._base.signature import Size, Symbol
from .._graph.size_text import print_expression, symbolic_value

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)

# Divisible by the usual strides and window sizes.
_DEFAULT_EXAMPLE = 32
# No tensor is this large; comparisons with such numbers come from open-ended slices.
_UNREACHABLE = 2**62
_LARGEST_SIZE = 2**31 - 1


def example_value(symbol: Symbol) -> int:
    if symbol.example is not None:
        return symbol.example
    value = max(_DEFAULT_EXAMPLE, symbol.minimum)
    return value if symbol.maximum is None else min(value, symbol.maximum)


class Sizes:
    def __init__(self, symbols: Sequence[Symbol], examples: Mapping[str, int]) -> None:
        self.env = ShapeEnv(specialize_zero_one=False, duck_shape=False)
        self.env._log_real_tensor_propagation = lambda *_: None  # type: ignore[method-assign,assignment]
        self._declared = {symbol.name: symbol for symbol in symbols}
        self._examples = examples
        self._values: dict[str, Any] = {}
        self._names: dict[sympy.Symbol, str] = {}
        self._printed: dict[Any, Size] = {}
        self._data_examples: dict[sympy.Symbol, int] = {}
        for symbol in symbols:
            expr: Any = self.env.create_symbol(
                examples[symbol.name],
                ConstantSource(symbol.name),
                DimDynamic.DYNAMIC,
                positive=True if symbol.minimum >= 1 else None,
                do_not_specialize_zero_one=True,
            )
            upper = int_oo if symbol.maximum is None else symbol.maximum
            self.env.var_to_range[expr] = ValueRanges(symbol.minimum, upper)
            self._names[expr] = symbol.name
            self._values[symbol.name] = self.env.create_symintnode(expr, hint=examples[symbol.name])

    def new_integer(self, example: int = _DEFAULT_EXAMPLE) -> Any:
        """A symbol for a number that depends on tensor values. `example` affects only speed.

        Where the trace must decide something about it, it supposes a typical size, and the call checks that.
        """
        number: Any = self.env.create_unbacked_symint()
        self.env.pending_fresh_unbacked_symbols.clear()
        self.env.real_tensor_prop_unbacked_vals[number.node.expr] = sympy.Integer(_DEFAULT_EXAMPLE)
        name = f"u{len(self._data_examples)}"
        while name in self._declared:
            name += "_"
        self._names[number.node.expr], self._data_examples[number.node.expr] = name, example
        return number

    def new_size(self, example: int = _DEFAULT_EXAMPLE, least: int = 0, most: Any = None) -> Any:
        """Likewise, for one that is known to be within bounds."""
        size = self.new_integer(example)
        self.env.var_to_range[size.node.expr] = ValueRanges(least, most if isinstance(most, int) else int_oo)
        return size

    def name_of(self, number: Any) -> str:
        return self._names.get(number.node._expr, "")

    def example(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return int(size)
        return int(size.node.expr.xreplace({**self.env.backed_var_to_val, **self._data_examples}))

    def data_sizes(self, used: Container[sympy.Symbol]) -> tuple[Symbol, ...]:
        found = []
        for expr, example in self._data_examples.items():
            if expr in used:
                least = int(max(self.env.var_to_range[expr].lower, -_LARGEST_SIZE))
                found.append(Symbol(self._names[expr], least, None, max(example, least)))
        return tuple(found)

    def _of_inputs(self) -> list[tuple[sympy.Symbol, str]]:
        return [(expr, name) for expr, name in self._names.items() if name in self._declared]

    def parse(self, size: Size) -> Any:
        return symbolic_value(size, self._values)

    def assume(self, constraint: str) -> bool:
        """Makes it a guard, if it holds at the examples."""
        condition = self.parse(constraint)
        if not (isinstance(condition, torch.SymBool) and isinstance(condition.node.expr, sympy.Or)):
            return bool(condition)
        # PyTorch 2.13 would learn nothing from alternatives, and may fail or take long to normalise them.
        self.env.guards.append(ShapeGuard(condition.node.expr, self.env._get_sloc(), False))
        return bool(condition.node.hint)

    def text(self, value: Any) -> Size:
        """A number or expression for `value`. Valid once the trace is over: guards equate symbols."""
        if not isinstance(value, SYMBOLIC_TYPES):
            return value
        raw = value.node._expr
        if raw not in self._printed:
            expr = self.env.simplify(raw)
            self._printed[raw] = int(expr) if expr.is_Integer else print_expression(expr, self._names)
        return self._printed[raw]

    def symbols(self) -> tuple[Symbol, ...]:
        found = []
        for expr, name in self._of_inputs():
            if expr in self.env.replacements:
                continue
            bounds = self.env.var_to_range[expr]
            maximum = int(bounds.upper) if bounds.upper < _UNREACHABLE else None
            found.append(Symbol(name, int(bounds.lower), maximum, self._examples[name]))
        return tuple(found)

    def constraints(self) -> tuple[str, ...]:
        texts: dict[str, None] = {}
        for condition in self._conditions():
            condition = self.env.replace(condition)
            if not self._always_holds(condition):
                texts[print_expression(condition, self._names)] = None
        return tuple(texts)

    def _conditions(self) -> Iterator[Any]:
        for guard in self.env.guards:
            yield from sympy.And.make_args(guard.expr)
        for expr, name in self._of_inputs():
            if expr in self.env.replacements:
                symbol = self._declared[name]
                yield sympy.Ge(expr, symbol.minimum, evaluate=False)
                if symbol.maximum is not None:
                    yield sympy.Le(expr, symbol.maximum, evaluate=False)

    def _always_holds(self, condition: Any) -> bool:
        if condition is sympy.true or any(abs(n) >= _UNREACHABLE for n in condition.atoms(sympy.Integer)):
            return True
        return bound_sympy(condition, self.env.var_to_range).lower is sympy.true

    def repaired_examples(self) -> dict[str, int] | None:
        """Examples that satisfy the equality whose failure just ended the trace, if there was one."""
        if not self.env.guards or not isinstance(failed := self.env.guards[-1].expr, sympy.Ne):
            return None
        known = {expr: self._examples[name] for expr, name in self._of_inputs()}
        for expr, name in self._of_inputs():
            if self._declared[name].example is not None or expr not in failed.free_symbols:
                continue
            others = {other: value for other, value in known.items() if other != expr}
            difference = sympy.expand((failed.lhs - failed.rhs).xreplace(others))
            polynomial = difference.as_poly(expr)
            for root in sympy.roots(polynomial) if polynomial is not None else ():
                if root.is_Integer and root >= 2 and root in self.env.var_to_range[expr]:
                    return {**self._examples, name: int(root)}
        return None
