"""What the schema of an ATen operation says about the values that it is given."""

from collections.abc import Iterator
from typing import Any

import torch

from ...._base.errors import ReadError
from .. import targets
from ..program import Fixed, Ref, Shaped, SourceProgram, Statement, abridged


def typed_arguments(statement: Statement) -> Iterator[tuple[str, str, Any]]:
    """The name, the schema's type and the value of each positional argument, if the overload is known."""
    function = targets.function(statement.target) if statement.kind == "call_function" else None
    if isinstance(function, torch._ops.OpOverload):
        for argument, value in zip(function._schema.arguments, statement.args, strict=False):
            yield argument.name, str(argument.type).removeprefix("Optional[").rstrip("]"), value


def take_size_lists_from_annotations(program: SourceProgram) -> None:
    """Replaces each input that is the whole size list of an annotated result by those sizes."""
    replaced: dict[str, None] = {}
    if all(parameter.type is not None for parameter in program.parameters):
        return
    for statement in program.statements:
        for position, (name, kind, value) in enumerate(typed_arguments(statement)):
            parameter = program.parameter(value.name) if isinstance(value, Ref) else None
            if parameter is None or parameter.type is not None or kind != "List[int":
                continue
            sizes = statement.type.shape if isinstance(statement.type, Shaped) else None
            if name not in ("size", "shape") or sizes is None or not all(type(s) is int for s in sizes):
                raise ReadError(
                    f"the input {parameter.name} is a list of integers that the dump does not give: "
                    "write its value in its place",
                    line=statement.line,
                )
            statement.args = (*statement.args[:position], list(sizes), *statement.args[position + 1 :])
            replaced[parameter.name] = None
    for parameter in program.parameters:
        if parameter.name in replaced:
            parameter.type = Fixed(None)
    if replaced:
        program.notes.append(f"pass None for {abridged(list(replaced))}: the annotations give those sizes")
