"""Size expressions, from SymPy's spelling to the one that signatures use."""

import ast
import re
from collections.abc import Mapping
from functools import lru_cache

from ..._base.errors import CallError, LoadError
from ..._base.signature import Size
from ..._base.sizes import evaluate, symbols_in

_LONGEST_EXPRESSION = 1000
_LARGEST_EXPONENT = 8
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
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
        return size if symbols_in(size) else value_at(size, {})
    except (SyntaxError, ValueError, IndexError, RecursionError, MemoryError, LoadError):
        return None


def substitute(size: Size, values: Mapping[str, Size]) -> Size:
    if isinstance(size, int):
        return size
    changed = parse_size(_SYMBOL.sub(lambda name: f"({values.get(name[0], name[0])})", size))
    return size if changed is None else changed


def value_at(size: Size, values: Mapping[str, int]) -> int | None:
    """None if a symbol has no value, or on division by zero."""
    try:
        return int(evaluate(size, values))
    except CallError:
        return None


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
            return f"({_respell(node.left)} {_OPERATORS[type(node.op)]} {_respell(node.right)})"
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
