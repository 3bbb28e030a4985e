"""Python numbers read out of tensors (`.item()`), kept in the graph as 0-d tensors."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import sympy
import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from .recorder import Recorder
from .regions import Region
from .registry import Refusal
from .symbols import SYMBOLIC_TYPES

T = TypeVar("T")

_TYPICAL_SIZE = 256
# Tells the messages of the model's own assertions from PyTorch's.
_OWN = "fxkiln: "


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(combine, terms)


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda term: function(term.double()).long()


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _folding(operator.add),
    "Mul": _folding(operator.mul),
    "Min": _folding(torch.minimum),
    "Max": _folding(torch.maximum),
    "And": _folding(operator.and_),
    "Or": _folding(operator.or_),
    "Not": torch.logical_not,
    "Abs": torch.abs,
    "Pow": torch.pow,
    "FloatPow": torch.pow,
    "PowByNatural": torch.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": lambda a, b: a.double() / b,
    "ToFloat": Tensor.double,
    "ExprCondPair": lambda *pair: pair,
    "Piecewise": lambda first, other: torch.where(first[1], first[0], other[0]),
    "Identity": lambda term: term,
    "TruncToInt": Tensor.long,
    "TruncToFloat": torch.trunc,
    "FloorToInt": _rounding(torch.floor),
    "CeilToInt": _rounding(torch.ceil),
    "RoundToInt": _rounding(torch.round),
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
}


def depends_on_data(value: Any) -> bool:
    return isinstance(value, SYMBOLIC_TYPES) and bool(free_unbacked_symbols(value))


class DataScalars:
    """Such a number becomes a size, which the host must wait for, only if some shape has it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._env = recorder.sizes.env
        self._tensors: dict[Any, Tensor] = {}
        # Where each symbol gets its value, in order.
        self._places: dict[Any, fx.Node] = {}
        self._sizes: set[Any] = set()
        self._shared: dict[Hashable, tuple[Region, Any]] = {}
        self.truths_read = 0

    def item(self, tensor: Tensor) -> Any:
        """A symbolic number that stands for the one element of `tensor`."""
        if not tensor.is_floating_point():
            self.truths_read += tensor.dtype == torch.bool
            number = self._bind(self._recorder.sizes.new_integer(), tensor)
            return number != 0 if tensor.dtype == torch.bool else number
        number = self._env.create_unbacked_symfloat()
        self._env.pending_fresh_unbacked_symbols.clear()
        return self._bind(number, tensor)

    def size(self, count: Tensor, *, least: int = 0, most: Any = None, example: int | None = None) -> Any:
        """Likewise for an integer that cannot leave these bounds."""
        sizes = self._recorder.sizes
        if example is None:
            example = _TYPICAL_SIZE if most is None else (sizes.example(most) + 1) // 2
        size = self._bind(sizes.new_size(example, least, most), count)
        self._sizes.add(size.node._expr)
        return size

    def adopt(self, size: Any) -> None:
        """Takes in a size that a branch or a loop gives its value."""
        value = self._recorder.blank((), torch.int64)
        self._recorder.record(torch.ops.aten.full.default, ([], size), {"dtype": torch.int64}, value)
        self._places[self._bind(size, value).node._expr].meta["is_repeat"] = True

    def _bind(self, number: Any, tensor: Tensor) -> Any:
        dtype = torch.float64 if tensor.is_floating_point() else torch.int64
        value = self._tensors[number.node._expr] = tensor.to(dtype, copy=True).reshape(())
        self._places[number.node._expr] = self._recorder.measure(number, value)
        return number

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes it once for each `key`, so that sizes which must be equal are one symbol."""
        region = self._recorder.region
        if key not in self._shared or self._shared[key][0] not in region.lineage():
            self._shared[key] = region, make()
        found: T = self._shared[key][1]
        return found

    def is_visible(self, size: Any, region: Region | None = None) -> bool:
        """Whether it has a value in `region`, which is by default the present one."""
        around = (region or self._recorder.region).lineage()
        symbols = free_unbacked_symbols(size) if isinstance(size, SYMBOLIC_TYPES) else ()
        return all(
            symbol in self._places and self._places[symbol].meta["region"] in around for symbol in symbols
        )

    def tensor(self, number: Any) -> Tensor:
        """A symbolic number or truth value as an f64, i64 or bool tensor."""
        return self._evaluate(number.node.expr)

    def assume(self, condition: Any, message: str) -> bool:
        """Lets the trace rely on `condition`, which each call checks, unless it holds only in a body."""
        if statically_known_true(condition):
            return True
        expr = condition.node.expr
        place = self._place_of(expr)
        if place is None or place.meta["region"] is not self._recorder.region:
            return False
        is_of_integers = all(symbol.is_integer for symbol in expr.free_symbols)
        return is_of_integers and bool(self._env.guard_or_defer_runtime_assert(expr, _OWN + message))

    def _place_of(self, expr: Any) -> fx.Node | None:
        """Where the last of its symbols gets its value."""
        symbols = free_unbacked_symbols(expr)
        if not symbols or not all(symbol in self._places for symbol in symbols):
            return None
        return max(self._places[symbol] for symbol in symbols)

    def assert_assumptions(self) -> None:
        """Checks at run time what the trace took on trust about the numbers, before a kernel relies on it."""
        for assertion in [each for listed in self._env.deferred_runtime_asserts.values() for each in listed]:
            if (place := self._place_of(assertion.expr)) is None:
                continue
            message = f"a value read from a tensor does not satisfy {assertion.expr}"
            if str(assertion.msg).startswith(_OWN):
                message = assertion.msg.removeprefix(_OWN)
            with self._recorder.back_at(place):
                torch.ops.aten._assert_async.msg(self._evaluate(assertion.expr), message)
            # No shape mentions a size that was found equal to another, but kernels still rely on its bounds.
            is_hidden = any(
                s in self._sizes and s in self._env.replacements for s in assertion.expr.free_symbols
            )
            place.meta["is_barrier"] |= is_hidden or "is_repeat" in place.meta

    def _evaluate(self, expr: Any) -> Tensor:
        if expr in self._tensors:
            return self._tensors[expr]
        if expr in (sympy.true, sympy.false):
            return torch.full((), bool(expr))
        if expr.is_Integer:
            return torch.full((), int(expr))
        if expr.is_Number:
            return torch.full((), float(expr), dtype=torch.float64)
        if expr.is_Symbol and not free_unbacked_symbols(expr):
            size: Any = self._env.create_symintnode(expr, hint=int(self._env.backed_var_to_val[expr]))
            return torch.full((), size, dtype=torch.int64)
        name = type(expr).__name__
        function = _FUNCTIONS.get(name)
        if name.startswith("OpaqueUnaryFn_"):
            function = getattr(torch, name.removeprefix("OpaqueUnaryFn_"))
        if function is None:
            raise Refusal(f"the scalar {expr} depends on tensor values in a way that is not supported")
        return function(*map(self._evaluate, expr.args))
