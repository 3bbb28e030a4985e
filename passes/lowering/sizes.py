"""Size and scalar expressions, as indices and expressions of the loop IR."""

import ast
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from ..._base.errors import CompileError
from ..._base.sizes import parse
from ..loops import functions
from ..loops.expr import Expr, apply, cast, const, index_value, select
from ..loops.index import Index, Symbol, as_index, ceil_div, maximum, minimum, nonnegative, product
from .scaled_sizes import scaled

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_FINEST_FRACTION = 1024
_ROUNDINGS = ("floor", "ceil", "trunc", "round")


def parse_size(text: str, symbols: Mapping[str, Symbol]) -> Index:
    size = _size(parse(text), symbols)
    if size is None:
        raise CompileError(f"cannot compute the size `{text}` in integers from the graph's inputs")
    return size


def parse_scalar(text: str, symbols: Mapping[str, Symbol]) -> Index | Expr:
    node = parse(text)
    size = _size(node, symbols)
    return _real(node, symbols) if size is None else size


def _size(node: ast.expr, symbols: Mapping[str, Symbol]) -> Index | None:
    match node:
        case ast.Constant(value=int(value)):
            return as_index(value)
        case ast.Name(id=name) if name in symbols:
            return symbols[name].index
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return None if (size := _size(operand, symbols)) is None else -size
        case ast.Call(func=ast.Name(id="floor" | "ceil" | "trunc" as name), args=[argument]):
            if (whole := _size(argument, symbols)) is not None:
                return whole
            if (ratio := _quotient(argument, symbols)) and (name != "trunc" or nonnegative(ratio[0])):
                return ceil_div(*ratio) if name == "ceil" else ratio[0] // ratio[1]
            if (scaling := _scaling(argument, symbols)) and nonnegative(scaling[0]):
                return scaled(*scaling, upwards=name == "ceil")
        case ast.Call(func=ast.Name(id="round"), args=[argument]):
            if (doubled := _doubled(argument, symbols)) is not None:
                # A half goes to the even neighbour.
                return (doubled[0] + 1) // 4 + ceil_div(doubled[1] - 1, 4)
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[first, *rest]):
            result = _size(first, symbols)
            for other in (_size(argument, symbols) for argument in rest):
                if result is None or other is None:
                    return None
                result = minimum(result, other) if name == "min" else maximum(result, other)
            return result
        case ast.BinOp(op=op):
            left, right = _size(node.left, symbols), _size(node.right, symbols)
            if left is None or right is None:
                return None
            if isinstance(op, ast.Pow) and right.static is not None and right.static >= 0:
                return product([left] * right.static)
            if isinstance(op, ast.FloorDiv | ast.Mod) and (right.static or 0) >= 0:
                return left // right if isinstance(op, ast.FloorDiv) else left % right
            if type(op) in _OPERATORS:
                return as_index(_OPERATORS[type(op)](left, right))
    return None


def _quotient(node: ast.expr, symbols: Mapping[str, Symbol]) -> tuple[Index, Index] | None:
    """A real expression as a ratio of integers that rounds to the same whole number as it does in f64."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)):
        return _exact(node, symbols)
    left, right = _exact(node.left, symbols), _exact(node.right, symbols)
    if left is None or right is None or not nonnegative(right[0]):
        return None
    return left[0] * right[1], left[1] * right[0]


def _doubled(node: ast.expr, symbols: Mapping[str, Symbol]) -> tuple[Index, Index] | None:
    """The floor and the ceiling of twice a real expression."""
    if ratio := _quotient(node, symbols):
        return ratio[0] * 2 // ratio[1], ceil_div(ratio[0] * 2, ratio[1])
    if (scaling := _scaling(node, symbols)) and nonnegative(size := scaling[0]):
        return scaled(size, 2 * scaling[1], upwards=False), scaled(size, 2 * scaling[1], upwards=True)
    return None


def _scaling(node: ast.expr, symbols: Mapping[str, Symbol]) -> tuple[Index, Fraction] | None:
    """A size and a positive factor, for an expression that rounds only their product."""
    match node:
        case (
            ast.BinOp(left=other, op=ast.Mult() | ast.Div(), right=ast.Constant(value=float(number)))
            | ast.BinOp(left=ast.Constant(value=float(number)), op=ast.Mult(), right=other)
        ) if number > 0 and (ratio := _exact(other, symbols)) and (below := ratio[1].static):
            return ratio[0], Fraction(number) ** (-1 if isinstance(node.op, ast.Div) else 1) / below
    return None


def _exact(node: ast.expr, symbols: Mapping[str, Symbol]) -> tuple[Index, Index] | None:
    """The numerator and denominator of an expression that f64 computes without rounding."""
    match node:
        case ast.Constant(value=float(value)) if (value * _FINEST_FRACTION).is_integer():
            numerator, denominator = value.as_integer_ratio()
            return as_index(numerator), as_index(denominator)
        case ast.Call(func=ast.Name(id="float"), args=[argument]):
            return _exact(argument, symbols)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult() as op):
            left, right = _exact(node.left, symbols), _exact(node.right, symbols)
            if left is None or right is None:
                return None
            terms = (
                (left[0], right[0]) if isinstance(op, ast.Mult) else (left[0] * right[1], right[0] * left[1])
            )
            return _OPERATORS[type(op)](*terms), left[1] * right[1]
    size = _size(node, symbols)
    return None if size is None else (size, as_index(1))


def _real(node: ast.expr, symbols: Mapping[str, Symbol]) -> Expr:
    if (size := _size(node, symbols)) is not None:
        return cast(index_value(size), "f64")
    match node:
        case ast.Constant(value=float(value)):
            return const(value, "f64")
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_real(operand, symbols)
        case ast.Call(func=ast.Name(id="float"), args=[argument]):
            return _real(argument, symbols)
        case ast.Call(func=ast.Name(id=name), args=[argument]) if name in (*_ROUNDINGS, "sqrt"):
            return apply(name, _real(argument, symbols))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[first, *rest]):
            result = _real(first, symbols)
            for other in (_real(argument, symbols) for argument in rest):
                result = select(other < result if name == "min" else other > result, other, result)
            return result
        case ast.BinOp(op=op):
            left, right = _real(node.left, symbols), _real(node.right, symbols)
            if isinstance(op, ast.Pow):
                return functions.power(left, right)
            if isinstance(op, ast.Div | ast.FloorDiv):
                return left / right if isinstance(op, ast.Div) else apply("floor", left / right)
            if type(op) in _OPERATORS:
                combined: Expr = _OPERATORS[type(op)](left, right)
                return combined
    raise CompileError(f"cannot compute `{ast.unparse(node)}` from the graph's inputs")
