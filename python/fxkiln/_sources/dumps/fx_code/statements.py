"""The grammar of FX Python code: print_readable, gm.code, repros and ExportedProgram prints."""

import ast
import re
from typing import Any

from ...._base.errors import ReadError
from .. import brackets
from ..annotations import parse_annotation
from ..literals import dotted_name, parse_python
from ..program import Ref, SourceProgram, Type, abridged, check_size, truncated
from .blocks import Code, Function
from .expressions import OPERATORS, Expressions

_FREEING = re.compile(r"(?:\w++\s*+=\s*+)++None")
_ANNOTATED = re.compile(r"(\w++)\s*+:")
_FLATTENING = re.compile(r"(?:fx_pytree\.tree_flatten_spec|pytree\.tree_leaves|self\._in_shuffle_graph)\(")
_DEBUGGING = re.compile(r"(?:print|breakpoint|(?:logging|logger|log)\.\w++|i?pdb\.set_trace)\(|import i?pdb")
_NOISE = re.compile(
    r"_rf\w*+(?:\.__| = torch\._C\._profiler)|(?:\w++ = )?self\._guards_fn\(|\w++\.clear\(\)$"
    r"|\w++ = iter\(\w++\)$|torch\.cuda\.synchronize\("
)


def parse_function(function: Function) -> SourceProgram:
    if function.error and not any(code.text == "..." for code in function.code):
        raise function.error
    program = _Body(function).program
    names = iter(name for name in function.subgraph_attributes() if not _has_class(function, name))
    for child in function.children:
        # Until PyTorch 2.4 a nested class has its type's name, and only its order identifies it.
        is_anonymous = child.class_name in ("<lambda>", "GraphModule", "")
        name = next(names, child.class_name) if is_anonymous else child.class_name
        program.children[name] = parse_function(child)
    return program


def _has_class(function: Function, name: str) -> bool:
    return any(child.class_name == name for child in function.children)


class _Body:
    def __init__(self, function: Function) -> None:
        self.program = SourceProgram(function.line, function.class_name)
        self._expressions = Expressions(self.program)
        self._declared: dict[str, Type | None] = {}
        self._boxed = False
        self._freed: set[str] = set()
        self._skipped: list[int] = []
        signature, *body = function.code
        self._signature(signature)
        for code in body:
            self._expressions.code = code
            for index, piece in enumerate(brackets.split(code.text, ";")):
                self._statement(piece, code, index == 0)
        if not self.program.result_line:
            raise truncated("forward ends here without a return", function.code[-1].line)
        if self._skipped:
            lines = abridged([str(line) for line in dict.fromkeys(self._skipped)], 12)
            self.program.notes.append(f"skipped print and other debugging statements (lines {lines})")

    def _signature(self, code: Code) -> None:
        opening = code.text.find("(")
        closing = brackets.closing(code.text, opening)
        if closing is None or not code.text.endswith(":"):
            raise truncated("the signature of forward is incomplete", code.line)
        parameters = brackets.split(code.text[opening + 1 : closing], ",")
        if parameters[:1] == ["self"]:
            del parameters[0]
        self._set_parameters([text for text in parameters if text not in ("*", "/")], code.line)

    def _set_parameters(self, parameters: list[str], line: int) -> None:
        self.program = self._expressions.program = SourceProgram(self.program.line, self.program.name)
        self._expressions.names.clear()
        for text in parameters:
            name, _, annotation = (brackets.split(text, "=") or [""])[0].partition(":")
            name = name.strip()
            if name == "...":
                raise truncated("parameters are left out", line)
            if not name.lstrip("*").isidentifier():
                raise ReadError(f"{name[:40]!r} is not a parameter name", line=line)
            if name.startswith("*"):
                self.program.notes.append(f"{name} takes no arguments: the dump does not say what it holds")
                continue
            declared = parse_annotation(annotation) or self._declared.get(name)
            self._expressions.names[name] = self.program.add_parameter(name, line, declared)

    def _statement(self, text: str, code: Code, starts_line: bool) -> None:
        names = self._expressions.names
        if text == "..." or (text.startswith("...") and text.endswith("...")):
            raise truncated("statements are left out here", code.line)
        if _FREEING.fullmatch(text):
            self._freed.update(freed := re.findall(r"\w++", text)[:-1])
            for name in freed if starts_line else ():
                names.setdefault(name, None)
            return
        if _DEBUGGING.match(text):
            self._skipped.append(code.line)
            return
        if _NOISE.match(text):
            return
        annotation = None
        if _ANNOTATED.match(text) or _FLATTENING.search(text):
            target, *values = brackets.split(text, "=")
            if len(values) == 1 and _FLATTENING.match(values[0]):
                self._flatten(target, code.line)
                return
            if match := _ANNOTATED.match(target):
                annotation = parse_annotation(target[match.end() :])
                if not values:
                    self._declared[match[1]] = annotation
                    return
                text = " = ".join([match[1], *values])
        self._execute(parse_python(text, code.line), annotation)

    def _flatten(self, target: str, line: int) -> None:
        """The real inputs of a pytree graph are the leaves that it unpacks."""
        if self.program.statements:
            raise ReadError("the arguments are unpacked after the first operation", line=line)
        if target[0] in "([" and brackets.closing(target, 0) == len(target) - 1:
            target = target[1:-1]
        self._declared |= {p.name: p.type for p in self.program.parameters if p.name not in self._declared}
        self._set_parameters(brackets.split(target, ","), line)

    def _execute(self, statement: ast.stmt, annotation: Type | None) -> None:
        expressions, line = self._expressions, self._expressions.code.line
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="next"))):
                if not self._boxed:
                    self._boxed = True
                    self._set_parameters([], line)
                expressions.names[name] = self.program.add_parameter(name, line, annotation)
            case ast.Assign(targets=[ast.Name(id=name)]):
                self._assign(name, check_size(expressions.value(statement.value, name), line), annotation)
            case ast.Assign(targets=[ast.Tuple(elts=targets)]) if all(
                isinstance(t, ast.Name) for t in targets
            ):
                whole = expressions.value(statement.value)
                for index, name in enumerate(map(ast.unparse, targets)):
                    expressions.names[name] = expressions.emit(
                        name, "call_function", "operator.getitem", whole, index
                    )
            case ast.Assign(targets=[ast.Subscript(value=base, slice=key)]):
                operands = map(expressions.value, (base, key, statement.value))
                expressions.emit("setitem", "call_function", "operator.setitem", *operands)
            case ast.AugAssign(target=ast.Name(id=name) as variable):
                operation = "i" + OPERATORS[type(statement.op)].rstrip("_")
                operands = map(expressions.value, (variable, statement.value))
                expressions.names[name] = expressions.emit(
                    operation, "call_function", f"operator.{operation}", *operands
                )
            case ast.Expr(value=ast.Call() as call):
                expressions.value(call)
            case ast.Return(value=None):
                raise truncated("the return has no value", line)
            case ast.Return(value=ast.Name(id=name)) if name in self._freed and expressions.names.get(name):
                # What is left of a longer name, such as add from add_12.
                raise truncated(f"it returns {name}, which was freed before", line)
            case ast.Return(value=ast.expr() as result):
                self.program.result = check_size(expressions.value(_leaves(result), "return"), line)
                self.program.result_line = line
            case ast.Pass():
                self.program.result_line = line
            case _:
                raise expressions.refusal(statement)

    def _assign(self, name: str, value: Any, annotation: Type | None) -> None:
        self._expressions.names[name] = value
        self._freed.discard(name)
        if annotation is None or not isinstance(value, Ref):
            return
        if self.program.statements and self.program.statements[-1].name == value.name:
            self.program.statements[-1].type = annotation
        elif not self.program.statements:
            self._declared[value.name] = annotation
            parameter = self.program.parameter(value.name)
            if parameter is not None and parameter.type is None:
                parameter.type = annotation


def _leaves(result: ast.expr) -> ast.expr:
    """The flat results of a pytree graph: the dump does not hold the structure that it restores."""
    if isinstance(result, ast.Call) and result.args:
        function = dotted_name(result.func)
        if function == "pytree.tree_unflatten":
            return _leaves(result.args[0])
        if function == "self._out_shuffle_graph":
            return ast.Tuple([arg for arg in result.args if not ast.unparse(arg).startswith("_tree_leaf_")])
    return result
