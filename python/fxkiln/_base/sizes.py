"""Evaluates the size expressions of a signature, and solves its symbols from a call's sizes."""

import ast
import functools
import math
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

from .errors import CallError, LoadError
from .signature import Signature, Size

# A size's place in the arguments, its expression, and its value in one call.
Fact = tuple[str, Size, int]

_FUNCTIONS: dict[str, Any] = {
    "abs": abs,
    "ceil": math.ceil,
    "float": float,
    "floor": math.floor,
    "max": max,
    "min": min,
    "round": round,
    "sqrt": math.sqrt,
    "trunc": math.trunc,
}
_SCOPE = {"__builtins__": {}, **_FUNCTIONS}
_SYNTAX = (
    *(ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Call),
    *(ast.Name, ast.Constant, ast.Load, ast.operator, ast.unaryop, ast.boolop, ast.cmpop),
)


@functools.lru_cache(maxsize=4096)
def _parse(expression: str) -> tuple[CodeType, frozenset[str]]:
    try:
        tree = ast.parse(expression, mode="eval")
    except SyntaxError:
        raise LoadError(f"{expression!r} is not a size expression") from None
    nodes = list(ast.walk(tree))
    if not all(isinstance(node, _SYNTAX) for node in nodes):
        raise LoadError(f"{expression!r} is not a size expression")
    names = frozenset(node.id for node in nodes if isinstance(node, ast.Name))
    return compile(tree, "<size>", "eval"), names.difference(_FUNCTIONS)


def symbols_in(size: Size) -> frozenset[str]:
    return _parse(size)[1] if isinstance(size, str) else frozenset()


def evaluate(size: Size, symbols: Mapping[str, int]) -> Any:
    if not isinstance(size, str):
        return size
    try:
        return eval(_parse(size)[0], _SCOPE, symbols)
    except NameError as error:
        raise CallError(f"{size} needs {error.name}, which no argument gives") from None
    except (ArithmeticError, ValueError) as error:
        raise CallError(f"{size} has no value for {_bindings(size, symbols)}: {error}") from None


def facts(signature: Signature, values: Mapping[str, Any]) -> list[Fact]:
    """What the inputs in `values`, by name, say about the symbols."""
    found: list[Fact] = []
    for spec in signature.inputs:
        value = values.get(spec.name)
        if spec.type is not None:
            pairs = zip(spec.type.shape, getattr(value, "shape", ()), strict=False)
            found += [(spec.name, size, actual) for size, actual in pairs]
        elif spec.kind == "int" and isinstance(value, int):
            found.append((spec.name, spec.value, value))
    return found


def solve_partly(facts: Sequence[Fact]) -> tuple[dict[str, int], dict[str, str]]:
    """The values of the symbols that `facts` determine, and the place that gave each."""
    symbols: dict[str, int] = {}
    origins: dict[str, str] = {}
    # Bare symbols go first: they are the sizes that a user would compare the others with.
    ordered = sorted(facts, key=lambda fact: not str(fact[1]).isidentifier())
    solved = -1
    while len(symbols) > solved:
        solved = len(symbols)
        for place, size, actual in ordered:
            unknown = symbols_in(size).difference(symbols)
            if len(unknown) == 1:
                (name,) = unknown
                value = _solve_linear(size, name, actual, symbols)
                if value is not None:
                    symbols[name], origins[name] = value, place
    return symbols, origins


def solve(signature: Signature, facts: Sequence[Fact]) -> dict[str, int]:
    """The symbols' values. Raises CallError unless they fit every fact, range and constraint."""
    symbols, origins = solve_partly(facts)
    for place, size, actual in facts:
        if not symbols_in(size) <= symbols.keys():
            raise CallError(f"{place} is {actual}, which is not of the form {size}")
        if (expected := evaluate(size, symbols)) != actual:
            reason = f"{size} = {expected}, as {_bindings(size, symbols, origins)}"
            raise CallError(f"{place} is {actual} but must be {reason if symbols_in(size) else expected}")
    for symbol in signature.symbols:
        value = symbols.get(symbol.name, symbol.minimum)
        if value < symbol.minimum:
            raise CallError(f"{_bindings(symbol.name, symbols, origins)} must be at least {symbol.minimum}")
        if symbol.maximum is not None and value > symbol.maximum:
            raise CallError(f"{_bindings(symbol.name, symbols, origins)} must be at most {symbol.maximum}")
    for constraint in signature.constraints:
        if not evaluate(constraint, symbols):
            raise CallError(f"the module needs {constraint}, but {_bindings(constraint, symbols, origins)}")
    return symbols


def _solve_linear(size: Size, name: str, actual: int, symbols: Mapping[str, int]) -> int | None:
    try:
        at = [evaluate(size, {**symbols, name: value}) for value in (0, 1, 2, 1009)]
    except CallError:
        return None
    slope = at[1] - at[0]
    if slope == 0 or at[2] != at[0] + 2 * slope or at[3] != at[0] + 1009 * slope:
        return None
    value, remainder = divmod(actual - at[0], slope)
    return None if remainder else int(value)


def _bindings(size: Size, symbols: Mapping[str, int], origins: Mapping[str, str] | None = None) -> str:
    return " and ".join(
        f"{name} = {symbols.get(name)}" + (f" ({origins[name]})" if origins else "")
        for name in sorted(symbols_in(size))
    )
