"""Size expressions, in the grammar of `signature.Size`: the parser, and the solver for symbols."""

import ast
import functools
import math
from collections.abc import Container, Iterator, KeysView, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple, SupportsIndex

from .errors import CallError, LoadError
from .signature import Signature, Size

# A size's place in the arguments, its expression, and its value in one call.
Fact = tuple[str, Size, int]

_FUNCTIONS: dict[str, Any] = {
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
_NOT_LINEAR = 2


class _Parsed(NamedTuple):
    tree: ast.expr
    code: CodeType
    degrees: dict[str, int]


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> _Parsed:
    try:
        tree = ast.parse(text.strip(), mode="eval")
        return _Parsed(tree.body, compile(tree, "<size>", "eval"), _degrees(tree.body))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise LoadError(f"{text!r} is not a size expression") from None


def _degrees(node: ast.expr) -> dict[str, int]:
    """Checks the grammar. Gives the symbols from left to right, with 1 for each that `node` is linear in."""
    match node:
        case ast.Constant(value=int() | float()):
            return {}
        case ast.Name(id=name):
            return {name: 1}
        case ast.UnaryOp(op=ast.USub()):
            return _degrees(node.operand)
        case ast.BinOp(op=ast.Add() | ast.Sub() | ast.Mult()):
            left, right = _degrees(node.left), _degrees(node.right)
            combine = sum if isinstance(node.op, ast.Mult) else max
            return {name: combine((left.get(name, 0), right.get(name, 0))) for name in left | right}
        case ast.BinOp(op=ast.Div() | ast.FloorDiv() | ast.Mod() | ast.Pow()):
            operands = [node.left, node.right]
        case ast.Call(func=ast.Name(id=name), args=[_, *_], keywords=[]) if name in _FUNCTIONS:
            operands = node.args
        case ast.Compare(ops=[ast.Eq() | ast.NotEq() | ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]):
            operands = [node.left, *node.comparators]
        case ast.BoolOp():
            operands = node.values
        case ast.UnaryOp(op=ast.Not()):
            operands = [node.operand]
        case _:
            raise ValueError
    return {name: _NOT_LINEAR for operand in operands for name in _degrees(operand)}


def parse(text: str) -> ast.expr:
    """Raises LoadError for anything outside the grammar. The tree is shared, and must not be changed."""
    return _parsed(text).tree


def symbols_in(size: Size) -> KeysView[str]:
    """From left to right."""
    return (_parsed(size).degrees if isinstance(size, str) else {}).keys()


def evaluate(size: Size, symbols: Mapping[str, Any]) -> Any:
    """`symbols` may also replace functions. Raises CallError if there is no value."""
    if not isinstance(size, str):
        return size
    try:
        return eval(_parsed(size).code, _SCOPE, symbols)
    except NameError as error:
        raise CallError(f"{size} needs {error.name}, which no argument gives") from None
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CallError(f"{size} has no value for {_bindings(size, symbols)}: {error}") from None


def solvable(sizes: Sequence[Size], known: Container[str]) -> Iterator[tuple[int, str]]:
    """Yields the position of a size that is linear in its one symbol that is not `known`, and that symbol.

    If the caller then adds the symbol to `known`, the search starts again, so earlier sizes are preferred.
    """
    position = 0
    while position < len(sizes):
        size = sizes[position]
        degrees = _parsed(size).degrees if isinstance(size, str) else {}
        unknown = [name for name in degrees if name not in known]
        if len(unknown) == 1 and degrees[unknown[0]] == 1:
            yield position, unknown[0]
            if unknown[0] in known:
                position = 0
                continue
        position += 1


def facts(signature: Signature, values: Mapping[str, Any]) -> list[Fact]:
    """What the inputs in `values`, by name, say about the symbols."""
    found: list[Fact] = []
    for spec in signature.inputs:
        value = values.get(spec.name)
        if spec.type is not None:
            pairs = zip(spec.type.shape, getattr(value, "shape", ()), strict=False)
            found += [(spec.name, size, actual) for size, actual in pairs]
        elif spec.kind == "int" and isinstance(value, SupportsIndex):
            found.append((spec.name, spec.value, int(value)))
    return found


def solve_partly(facts: Sequence[Fact]) -> tuple[dict[str, int], dict[str, str]]:
    """The values of the symbols that `facts` determine, and the place that gave each."""
    symbols: dict[str, int] = {}
    origins: dict[str, str] = {}
    # Bare symbols go first: they are the sizes that a user would compare the others with.
    ordered = sorted(facts, key=lambda fact: not str(fact[1]).isidentifier())
    for position, name in solvable([size for _, size, _ in ordered], symbols):
        place, size, actual = ordered[position]
        if (value := actual if size == name else _root(size, name, actual, symbols)) is not None:
            symbols[name], origins[name] = int(value), place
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


def _root(size: Size, name: str, actual: int, symbols: Mapping[str, int]) -> int | None:
    """The whole value of `name` that makes `size`, which is linear in it, equal `actual`."""
    try:
        at_0, at_1 = (evaluate(size, {**symbols, name: value}) for value in (0, 1))
    except CallError:
        return None
    return None if at_1 == at_0 or (actual - at_0) % (at_1 - at_0) else (actual - at_0) // (at_1 - at_0)


def _bindings(size: Size, symbols: Mapping[str, int], origins: Mapping[str, str] | None = None) -> str:
    return " and ".join(
        f"{name} = {symbols.get(name)}" + (f" ({origins[name]})" if origins else "")
        for name in sorted(symbols_in(size))
    )
