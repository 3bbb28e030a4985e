"""Size expressions: from SymPy's spelling to the one that signatures use, and their evaluation."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from ..._base.signature import Size

_LONGEST_EXPRESSION = 1000
_LARGEST_EXPONENT = 8
_OPERATORS: dict[type, tuple[str, Callable[[int, int], int]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow),
}
_FUNCTIONS = {
    "Mod": "({} % {})",
    "PythonMod": "({} % {})",
    "FloorDiv": "({} // {})",
    "CleanDiv": "({} // {})",
    "CeilDiv": "(-(-{} // {}))",
    "ModularIndexing": "({} // {} % {})",
    "Identity": "{}",
}
_ROUNDINGS = {"floor": "FloorDiv", "FloorToInt": "FloorDiv", "ceiling": "CeilDiv", "CeilToInt": "CeilDiv"}
_SYMBOL = re.compile(r"\b[A-Za-z_]\w*+(?!\()")


@lru_cache(maxsize=4096)
def parse_size(text: str) -> Size | None:
    """None if the text is not an integer expression that a signature can hold."""
    text = text.strip()
    if len(text) > _LONGEST_EXPRESSION or not text.isascii():
        return None
    try:
        size = ast.unparse(ast.parse(_respell(ast.parse(text, mode="eval").body), mode="eval"))
        return size if symbols_of(size) else evaluate(size, {})
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError):
        return None


def symbols_of(size: Size) -> list[str]:
    return [] if isinstance(size, int) else list(dict.fromkeys(_SYMBOL.findall(size)))


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int):
        return size
    changed = parse_size(_SYMBOL.sub(lambda name: f"({values.get(name[0], name[0])})", size))
    return size if changed is None else changed


def evaluate(size: Size, values: Mapping[str, int]) -> int | None:
    """None if a symbol has no value, or on division by zero."""

    def visit(node: Any) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)][1](visit(node.left), visit(node.right))
        if isinstance(node, ast.UnaryOp):
            return -visit(node.operand)
        if isinstance(node, ast.Call):
            return (min if ast.unparse(node.func) == "min" else max)(map(visit, node.args))
        return values[node.id] if isinstance(node, ast.Name) else int(node.value)

    try:
        return size if isinstance(size, int) else visit(ast.parse(size, mode="eval").body)
    except (KeyError, ZeroDivisionError):
        return None


def linear_form(size: Size) -> tuple[str, int, int] | None:
    """(s, a, b) if the size is a*s + b, so that a call's sizes determine s."""
    names = symbols_of(size)
    if len(names) != 1 or re.search(r"//|%|\*\*|min\(|max\(", str(size)):
        return None
    at_0, at_1, at_2 = (evaluate(size, {names[0]: value}) or 0 for value in range(3))
    return (names[0], at_1 - at_0, at_0) if at_2 - at_1 == at_1 - at_0 != 0 else None


def _respell(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=int() as value) if abs(value) < 2**63:
            return str(int(value))
        case ast.Name(id=name) if name not in ("min", "max") and not name.startswith("__"):
            return name
        case ast.UnaryOp(op=ast.USub()):
            return f"(-{_respell(node.operand)})"
        case (
            ast.BinOp(left=base, op=ast.Pow(), right=exponent)
            | ast.Call(func=ast.Name(id="PowByNatural"), args=[base, exponent])
        ):
            inner = _respell(base)
            if "**" not in inner and 0 <= int(_respell(exponent)) <= _LARGEST_EXPONENT:
                return f"({inner} ** {_respell(exponent)})"
        case ast.BinOp() if type(node.op) in _OPERATORS:
            return f"({_respell(node.left)} {_OPERATORS[type(node.op)][0]} {_respell(node.right)})"
        case ast.Call(func=ast.Name(id="Max" | "Min" | "max" | "min" as name), args=[_, _, *_]):
            return f"{name.lower()}({', '.join(map(_respell, node.args))})"
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS:
            return _FUNCTIONS[name].format(*map(_respell, node.args))
        case ast.Call(
            func=ast.Name(id=name),
            args=[
                ast.BinOp(left=left, op=ast.Div(), right=right)
                | ast.Call(func=ast.Name(id="IntTrueDiv"), args=[left, right])
            ],
        ) if name in _ROUNDINGS:
            return _FUNCTIONS[_ROUNDINGS[name]].format(_respell(left), _respell(right))
    raise ValueError("not a size")
