"""Turns the expressions of FX Python code into statements of a SourceProgram."""

import ast
from typing import Any

import torch

from ...._base.errors import ReadError
from ..literals import CPU, UNKNOWN, dotted_name, excerpt, named_constant
from ..program import Kind, OpName, Ref, SourceProgram, check_size, truncated
from .blocks import Code

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.MatMult: "matmul",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Is: "is_",
    ast.IsNot: "is_not",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Not: "not_",
}
_MODULES = ("torch", "math", "operator", "_operator", "aten", "prims", "F", "nn", "builtins", "executorch")


class Expressions:
    """Evaluates to literals, Refs and containers of them; `names` holds the local variables."""

    def __init__(self, program: SourceProgram) -> None:
        self.program = program
        self.names: dict[str, Any] = {}
        self.code = Code("", program.line)

    def emit(self, name: str, kind: Kind, target: str, *args: Any, **kwargs: Any) -> Ref:
        return self._emit(name, kind, target, args, kwargs)

    def value(self, node: ast.expr, name: str = "value") -> Any:
        if (path := self._attribute_path(node)) is not None:
            return self.emit(name, "get_attr", path)
        match node:
            case ast.Constant(value=constant) if not isinstance(constant, bytes):
                return constant
            case ast.Name(id=local) if local in self.names:
                return self.names[local]
            case ast.Name() | ast.Attribute() if (dotted := self._global_name(node)) is not None:
                return self._global(dotted)
            case ast.Attribute():
                return self.emit(name, "call_function", "getattr", self.value(node.value), node.attr)
            case ast.Tuple():
                return tuple(self._items(node.elts))
            case ast.List():
                return self._items(node.elts)
            case ast.Dict():
                return self._dictionary(node)
            case ast.Slice():
                return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))
            case ast.Subscript():
                return self._subscript(self.value(node.value), self.value(node.slice), name)
            case ast.UnaryOp():
                return self._unary(node, name)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ):
                if type(op) in OPERATORS:
                    return self._binary(OPERATORS[type(op)], self.value(left), self.value(right), name)
            case ast.Call():
                return self._call(node, name)
        raise self.refusal(node)

    def refusal(self, node: ast.AST) -> ReadError:
        return ReadError(f"{excerpt(ast.unparse(node))} is not something that FX prints", line=self.code.line)

    def _emit(self, name: str, kind: Kind, target: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ref:
        check_size((args, kwargs), self.code.line)
        return self.program.add(name, kind, target, args, kwargs, line=self.code.line, model=self.code.model)

    def _attribute_path(self, node: ast.expr) -> str | None:
        """ "a.0.b" for getattr(self.a, "0").b"""
        parts = []
        while True:
            match node:
                case ast.Attribute(value=node, attr=part):
                    parts.append(part)
                case ast.Call(func=ast.Name(id="getattr"), args=[node, ast.Constant(value=str() as part)]):
                    parts.append(part)
                case ast.Name(id="self") if parts and "self" not in self.names:
                    return ".".join(reversed(parts))
                case _:
                    return None

    def _global_name(self, node: ast.expr) -> str | None:
        dotted = dotted_name(node)
        if dotted is None or dotted.startswith("torch.ops."):
            return dotted
        return None if dotted.partition(".")[0] in self.names else dotted

    def _global(self, dotted: str) -> Any:
        constant = named_constant(dotted)
        if constant is not UNKNOWN:
            return constant
        if dotted.startswith(("torch.", "executorch_")):
            return OpName(dotted)
        raise truncated(f"{dotted.partition('.')[0]} is used but never defined", self.code.line)

    def _items(self, nodes: list[ast.expr]) -> list[Any]:
        items = []
        for node in nodes:
            if not isinstance(node, ast.Starred):
                items.append(self.value(node))
            elif isinstance(unpacked := self.value(node.value), list | tuple):
                items += unpacked
            else:
                raise self.refusal(node)
        return items

    def _dictionary(self, node: ast.Dict) -> dict[Any, Any]:
        keys = [key and self.value(key) for key in node.keys]
        if not all(isinstance(key, str | int) for key in keys):
            raise self.refusal(node)
        return dict(zip(keys, map(self.value, node.values), strict=True))

    def _subscript(self, base: Any, index: Any, name: str) -> Any:
        if isinstance(base, list | tuple) and isinstance(index, int) and -len(base) <= index < len(base):
            return base[index]
        return self.emit(name, "call_function", "operator.getitem", base, index)

    def _unary(self, node: ast.UnaryOp, name: str) -> Any:
        inner = node.operand
        if isinstance(node.op, ast.USub) and isinstance(inner, ast.BinOp) and isinstance(inner.op, ast.Pow):
            base = self.value(inner.left)
            if isinstance(base, int | float):
                # FX prints pow(-2, x) without brackets, and never two operators in one statement.
                return self._binary("pow", -base, self.value(inner.right), name)
            operand = self._binary("pow", base, self.value(inner.right), "pow")
        else:
            operand = self.value(inner)
        if isinstance(node.op, ast.USub) and isinstance(operand, int | float | complex):
            return -operand
        return self.emit(name, "call_function", f"operator.{OPERATORS[type(node.op)]}", operand)

    def _binary(self, operation: str, left: Any, right: Any, name: str) -> Any:
        if operation in ("add", "sub") and isinstance(left, int | float) and isinstance(right, complex):
            return left + right if operation == "add" else left - right
        return self.emit(name, "call_function", f"operator.{operation}", left, right)

    def _call(self, node: ast.Call, name: str) -> Any:
        function = self._global_name(node.func)
        if function in ("device", "torch.device"):
            return CPU
        if function == "torch.Tensor":
            raise ReadError("the printer left out the values of this tensor constant", line=self.code.line)
        if any(keyword.arg is None for keyword in node.keywords):
            raise self.refusal(node)
        args = tuple(self._items(node.args))
        kwargs = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        if (path := self._attribute_path(node.func)) is not None:
            return self._emit(name, "call_module", path, args, kwargs)
        if function == "slice" and 1 <= len(args) <= 3:
            return slice(*args)
        if function == "torch.Size" and len(args) == 1 and isinstance(args[0], list | tuple):
            return tuple(args[0])
        if function == "float" and args in (("inf",), ("-inf",), ("nan",)):
            return float(args[0])
        if function == "complex" and len(args) == 2 and all(isinstance(part, int | float) for part in args):
            return complex(*args)
        if function is not None and ("." not in function or function.partition(".")[0] in _MODULES):
            if name == "return" and kwargs and not args and function.rpartition("_")[2][:1].isupper():
                return tuple(kwargs.values())  # A named tuple of results.
            return self._emit(name, "call_function", function, args, kwargs)
        if isinstance(node.func, ast.Attribute):
            if function is not None and hasattr(torch.Tensor, node.func.attr) is False:
                return self._emit(name, "call_function", function, args, kwargs)
            return self._emit(
                name, "call_method", node.func.attr, (self.value(node.func.value), *args), kwargs
            )
        raise self.refusal(node)
