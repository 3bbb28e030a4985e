"""Size expressions as text, to and from PyTorch's symbolic scalars."""

import ast
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from .._base import sizes
from .._base.signature import Size

_SYMBOLIC_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "float": torch.sym_float,
    "sqrt": torch._sym_sqrt,  # type: ignore[attr-defined]
}
_INFIX = {
    "Add": "+",
    "Mul": "*",
    "FloorDiv": "//",
    "CleanDiv": "//",
    "Mod": "%",
    "PythonMod": "%",
    "IntTrueDiv": "/",
    "FloatTrueDiv": "/",
    "FloatPow": "**",
    "PowByNatural": "**",
    "And": "and",
    "Or": "or",
}
_CALLS = {
    "Min": "min",
    "Max": "max",
    "ToFloat": "float",
    "floor": "floor",
    "FloorToInt": "floor",
    "ceiling": "ceil",
    "CeilToInt": "ceil",
    "TruncToInt": "trunc",
    "TruncToFloat": "trunc",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


class InexpressibleError(Exception):
    """PyTorch computed a size with a function that the signature's grammar lacks."""


def symbolic_value(size: Size, symbols: Mapping[str, Any]) -> Any:
    """As `sizes.evaluate`, but leaves no guard: Python's `min`, `or` and `not` would each ask for a truth."""
    match sizes.parse(size) if isinstance(size, str) else size:
        case ast.BoolOp(op=op, values=terms):
            values = (symbolic_value(ast.unparse(term), symbols) for term in terms)
            return functools.reduce(operator.and_ if isinstance(op, ast.And) else operator.or_, values)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return torch.sym_not(symbolic_value(ast.unparse(operand), symbols))
    return sizes.evaluate(size, {**_SYMBOLIC_FUNCTIONS, **symbols})


def print_expression(expr: Any, names: Mapping[sympy.Symbol, str]) -> str:
    """`expr`, one of a ShapeEnv's SymPy expressions, in the signature's grammar."""

    def operand(term: Any) -> str:
        text = visit(term)
        bare = term.is_Symbol or type(term).__name__ in _CALLS or (term.is_Number and text[0] != "-")
        return text if bare else f"({text})"

    def summand(term: Any) -> str:
        return visit(term) if term.is_Mul or term.is_Number else operand(term)

    def visit(term: Any) -> str:
        kind = type(term).__name__
        if term.is_Symbol and term in names:
            return names[term]
        if term.is_Integer:
            return str(term)
        if term.is_Number and term.is_finite:
            return repr(float(term))
        if term.is_Relational:
            return f"{visit(term.lhs)} {term.rel_op} {visit(term.rhs)}"
        if term.is_Add:
            ordered = sorted(term.args, key=lambda t: (t.is_Number, t.could_extract_minus_sign(), visit(t)))
            first, *rest = ordered
            signed = (
                f" - {summand(-t)}" if t.could_extract_minus_sign() else f" + {summand(t)}" for t in rest
            )
            return summand(first) + "".join(signed)
        if term.is_Mul:
            factors = sorted(term.args, key=lambda t: (not t.is_Number, visit(t)))
            return "*".join(visit(t) if t.is_Number else operand(t) for t in factors)
        if term.is_Pow:
            return f"{operand(term.base)}**{operand(term.exp)}"
        if kind in _INFIX:
            return f" {_INFIX[kind]} ".join(map(operand, term.args))
        if kind in _CALLS:
            return f"{_CALLS[kind]}({', '.join(map(visit, term.args))})"
        if kind == "Not":
            return f"not {operand(term.args[0])}"
        if kind == "Identity":
            return operand(term.args[0])
        if kind == "Abs":
            return f"max({visit(term.args[0])}, {visit(-term.args[0])})"
        raise InexpressibleError(str(term))

    return visit(expr)
