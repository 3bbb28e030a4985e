"""The constants that FX prints, shared by its code, listings and tables."""

import ast
import math
import warnings
from typing import Any

import torch

from ..._base.errors import ReadError

_NAMES = {
    "inf": math.inf,
    "nan": math.nan,
    "math.inf": math.inf,
    "math.nan": math.nan,
    "math.pi": math.pi,
    "Ellipsis": ...,
    "None": None,
    "True": True,
    "False": False,
}
_NAMES |= {
    f"torch.{name}": value
    for name, value in vars(torch).items()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}

UNKNOWN = object()
CPU = torch.device("cpu")


def named_constant(name: str) -> Any:
    return _NAMES.get(name, UNKNOWN)


def parse_python(text: str, line: int | None) -> ast.stmt:
    """The syntax tree of one statement. Nothing is compiled or run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (statement,) = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is not one plain statement"
        raise ReadError(f"cannot parse {excerpt(text)}: {reason}", line=line) from None
    return statement


def dotted_name(node: ast.expr) -> str | None:
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else None


def literal(node: ast.expr, line: int | None) -> Any:
    """A constant or a sequence of them. An unknown name is a string whose quotes a repr left out."""
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Tuple(elts=items):
            return tuple(literal(item, line) for item in items)
        case ast.List(elts=items):
            return [literal(item, line) for item in items]
        case ast.UnaryOp(op=ast.USub()) if isinstance(value := literal(node.operand, line), int | float):
            return -value
        case ast.Call(args=[sizes]) if dotted_name(node.func) == "torch.Size":
            return literal(sizes, line)
        case ast.Call() if dotted_name(node.func) in ("device", "torch.device"):
            return CPU
    name = dotted_name(node)
    if name is None:
        raise ReadError(f"expected a constant, not {excerpt(ast.unparse(node))}", line=line)
    return _NAMES.get(name, name)


def excerpt(text: str) -> str:
    return repr(text if len(text) <= 80 else text[:77] + "...")
