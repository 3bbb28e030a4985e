"""Python numbers read out of tensors (`.item()`), kept in the graph as 0-d tensors."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .recorder import Recorder
from .registry import Refusal
from .symbols import SYMBOLIC_TYPES


def _folding(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *terms: functools.reduce(combine, terms)


def _rounding(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda term: function(term.double()).long()


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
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
    def __init__(self, recorder: Recorder) -> None:
        self._env = recorder.sizes.env
        self._tensors: dict[Any, Tensor] = {}

    def item(self, tensor: Tensor) -> Any:
        """A symbolic number that stands for the one element of `tensor`."""
        real = tensor.is_floating_point()
        number: Any = self._env.create_unbacked_symfloat() if real else self._env.create_unbacked_symint()
        self._env.pending_fresh_unbacked_symbols.clear()
        wide = tensor.to(torch.float64 if real else torch.int64, copy=True)
        self._tensors[number.node.expr] = wide.reshape(())
        return number != 0 if tensor.dtype == torch.bool else number

    def tensor(self, number: Any) -> Tensor:
        """A symbolic number or truth value as an f64, i64 or bool tensor."""
        return self._evaluate(number.node.expr)

    def assert_assumptions(self) -> None:
        """Checks at run time what PyTorch took on trust about the numbers while it traced."""
        for assertions in list(self._env.deferred_runtime_asserts.values()):
            for assertion in assertions:
                if free_unbacked_symbols(assertion.expr) <= self._tensors.keys():
                    message = f"a value read from a tensor does not satisfy {assertion.expr}"
                    torch.ops.aten._assert_async.msg(self._evaluate(assertion.expr), message)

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
