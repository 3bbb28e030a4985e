"""Size expressions as text (the grammar of `signature.Size`): evaluating and printing them."""

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": lambda *values: functools.reduce(torch.sym_min, values),
    "max": lambda *values: functools.reduce(torch.sym_max, values),
    "float": torch.sym_float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
    "round": round,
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


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def symbols_in(size: int | str) -> list[str]:
    if isinstance(size, int):
        return []
    names = [node.id for node in ast.walk(_parse(size)) if isinstance(node, ast.Name)]
    return [name for name in names if name not in _FUNCTIONS]


def evaluate(size: int | str, symbols: Mapping[str, Any]) -> Any:
    """The value of an expression, over numbers or over PyTorch's symbolic scalars."""

    def visit(node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as value):
                return value
            case ast.Name(id=name):
                return symbols[name]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](visit(operand))
            case ast.BinOp(left=left, op=op, right=right):
                return _OPERATORS[type(op)](visit(left), visit(right))
            case ast.BoolOp(op=op, values=values):
                return functools.reduce(_OPERATORS[type(op)], map(visit, values))
            case ast.Compare(left=left, ops=ops, comparators=rest):
                terms = [visit(term) for term in (left, *rest)]
                tests = (_OPERATORS[type(op)](terms[i], terms[i + 1]) for i, op in enumerate(ops))
                return functools.reduce(operator.and_, tests)
            case ast.Call(func=ast.Name(id=name), args=args) if name in _FUNCTIONS:
                return _FUNCTIONS[name](*map(visit, args))
        raise ValueError(f"{size!r} is not a size expression")

    return size if isinstance(size, int) else visit(_parse(size))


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
