"""Applies the user's `shapes` and the types of their `weights` to a program."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..._base.dtypes import FLOATS
from ..._base.errors import ReadError, UsageError
from ..._base.signature import Size
from ..._base.sizes import solve_partly, symbols_in
from .annotations import parse_annotation
from .dtypes import respell_dtype
from .layers import is_layer
from .program import (
    Attribute,
    Fixed,
    Integer,
    Layer,
    Parameter,
    Ref,
    Shaped,
    SourceProgram,
    Statement,
    Type,
    abridged,
)
from .sizes import parse_size, substitute
from .targets import base_name
from .weights import KnownValues, Weights

_DTYPE = re.compile(r"(?:bf|[su]?i|u|f|b|float|bfloat|u?int)\d+|bool")


def spell(declared: Shaped) -> str:
    """As --shape takes it."""
    return "x".join([*map(str, declared.shape), declared.dtype or "f32"])


def apply_layers(program: SourceProgram, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Takes the entries that describe submodules, and returns the others."""
    called = {statement.target for statement in program.statements if statement.kind == "call_module"}
    rest = {}
    for name, value in shapes.items():
        if name in called and is_layer(str(value)):
            program.layers[name] = Layer(str(value), None)
        elif name in called:
            raise UsageError(
                f"{name} is a submodule: describe it as a standard layer, such as 'Linear(64, 128)'"
            )
        elif name == "training" and called:
            program.training = str(value).lower() in ("1", "true")
        else:
            rest[name] = value
    return rest


def apply_shapes(program: SourceProgram, shapes: Mapping[str, Any]) -> None:
    holders: dict[str, Parameter | Attribute] = {
        alias: attribute for attribute in program.attributes.values() for alias in attribute.aliases
    }
    holders |= program.attributes
    holders |= {parameter.name: parameter for parameter in program.parameters}
    symbols = {
        name
        for parameter in program.parameters
        for size in sizes_of(parameter.type)
        for name in symbols_in(size)
    }
    bound: dict[str, Size] = {}
    for name, value in shapes.items():
        if name not in holders and name not in symbols:
            close = difflib.get_close_matches(str(name), [*holders, *symbols], 3) or list(holders)[:5]
            raise UsageError(
                f"--shape names {name!r}, which the graph does not have; it has {', '.join(close)}"
            )
        given = _parse(name, value)
        holder = holders.get(name)
        if holder is None:
            if not isinstance(given, Integer) or given.value is None:
                raise UsageError(f"{name} is a size: give it a number, as in --shape {name}=32")
            bound[name] = given.value
        else:
            _override(name, holder, given, program, bound)
    for statement in number_reads(program):
        if isinstance(holders[statement.args[0].name].type, Fixed):
            statement.kind, statement.target, statement.type = "call_function", "operator.pos", None
    if bound:
        substitute_symbols(program, bound)


def number_reads(program: SourceProgram) -> list[Statement]:
    """The statements that take the number out of an input."""
    inputs = {parameter.name for parameter in program.parameters}
    return [
        statement
        for statement in program.statements
        if len(statement.args) == 1
        and isinstance(statement.args[0], Ref)
        and statement.args[0].name in inputs
        and base_name(statement.target) in ("item", "_local_scalar_dense")
    ]


def apply_weights(program: SourceProgram, weights: Weights) -> KnownValues:
    values = KnownValues(weights)
    used, converted = set(), []
    names = [(name, *each.aliases) for name, each in program.attributes.items() if not each.is_constant]
    if note := weights.match_names(names):
        program.notes.append(note)
    for name, attribute in program.attributes.items():
        key = next((key for key in (name, *attribute.aliases) if key in weights.names), None)
        if key is None:
            if attribute.value is not None:
                values.set(name, attribute.value)
            continue
        given, declared = weights.type(key), attribute.type
        any_dtype = attribute.is_of_layer or (declared is not None and declared.dtype is None)
        if declared and not any_dtype and len({declared.dtype, given.dtype} & FLOATS) == 2:
            weights.convert(key, str(declared.dtype))
            given = Shaped(declared.dtype, given.shape)
            converted.append(key)
        if declared and (declared.shape != given.shape or not (any_dtype or declared.dtype == given.dtype)):
            raise ReadError(
                f"the graph needs {name} to be {spell(declared)}, but the weights hold {spell(given)}",
                line=attribute.line,
            )
        attribute.type = given
        values.set(name, key)
        used.add(key)
    if converted:
        program.notes.append(
            f"converted {len(converted)} given weights to the graph's types: {abridged(converted)}"
        )
    for parameter in program.parameters:
        if parameter.type is None and parameter.name in weights.names:
            parameter.type = weights.type(parameter.name)
    if unused := sorted(map(str, weights.names - used)):
        inputs = {parameter.name for parameter in program.parameters}
        reason = "are arguments of the graph" if inputs.issuperset(unused) else "are not weights of the graph"
        program.notes.append(
            f"ignored the values of {len(unused)} given weights, which {reason}: {abridged(unused)}"
        )
    return values


def sizes_of(declared: Type | None) -> tuple[Size, ...]:
    if isinstance(declared, Integer) and declared.value is not None:
        return (declared.value,)
    return declared.shape if isinstance(declared, Shaped) else ()


def substitute_symbols(program: SourceProgram, values: Mapping[str, Size]) -> None:
    def changed(declared: Type | None) -> Type | None:
        if isinstance(declared, Integer) and declared.value is not None:
            return replace(declared, value=substitute(declared.value, values))
        if not isinstance(declared, Shaped):
            return declared
        strides = declared.strides and tuple(substitute(size, values) for size in declared.strides)
        return replace(declared, shape=tuple(substitute(s, values) for s in declared.shape), strides=strides)

    for parameter in program.parameters:
        parameter.type = changed(parameter.type)
    for statement in program.statements:
        statement.type = changed(statement.type)
    for name, value in values.items():
        symbol = program.symbols.pop(name, None)
        if symbol and isinstance(value, int) and not symbol.minimum <= value <= (symbol.maximum or value):
            raise UsageError(f"{name} = {value} is outside the range that the dump gives it")


def _override(
    name: str, holder: Parameter | Attribute, given: Type, program: SourceProgram, bound: dict[str, Size]
) -> None:
    declared = holder.type
    if isinstance(given, Integer) and (isinstance(declared, Shaped) or isinstance(holder, Attribute)):
        given = Shaped(None, sizes_of(given))
    if isinstance(given, Shaped) and isinstance(declared, Shaped):
        given = replace(given, dtype=given.dtype or declared.dtype)
    if isinstance(holder, Attribute) and not (
        isinstance(given, Shaped) and all(isinstance(s, int) for s in given.shape)
    ):
        raise UsageError(f"{name} is a weight: give it a static shape, such as 64x128xf32")
    old, new = sizes_of(declared), sizes_of(given)
    agrees = len(old) == len(new) and getattr(declared, "dtype", None) == getattr(given, "dtype", None)
    for was, now in zip(old, new, strict=False):
        if isinstance(now, int) and (solved := solve_partly([(name, was, now)])[0]):
            ((symbol, value),) = solved.items()
            if bound.setdefault(symbol, value) != value:
                raise UsageError(f"--shape makes {symbol} both {bound[symbol]} and {value}")
        elif was != now:
            agrees = False
    if declared is not None and not agrees:
        # The annotations describe the graph at other types, and no longer hold.
        for statement in program.statements:
            statement.type = None
    holder.type = given  # type: ignore[assignment]


def _parse(name: str, value: Any) -> Type:
    if isinstance(value, bool | float) or value is None:
        return Fixed(value)
    if isinstance(value, int):
        return Integer(value)
    if isinstance(value, tuple | list):
        return _shaped(name, None, ["?" if size is None else str(size) for size in value], value)
    text = str(value).strip()
    if text in ("None", "True", "False"):
        return Fixed({"None": None, "True": True, "False": False}[text])
    if re.fullmatch(r"-?\d{1,18}", text):
        return Integer(int(text))
    if re.fullmatch(r"-?(?:\d+\.\d*|\d+(?:\.\d*)?e[-+]?\d+)", text):
        return Fixed(float(text))
    if annotation := parse_annotation(text):
        return annotation
    parts = [part.strip() for part in re.split(r"[x,]", text.strip("[]()")) if part.strip()]
    dtype = respell_dtype(parts.pop()) if parts and _DTYPE.fullmatch(parts[-1]) else None
    return _shaped(name, dtype, parts, value)


def _shaped(name: str, dtype: str | None, parts: list[str], value: Any) -> Shaped:
    stem = re.sub(r"\W", "_", name, flags=re.ASCII)
    sizes = [f"{stem}_{axis}" if part == "?" else parse_size(part) for axis, part in enumerate(parts)]
    shape = tuple(size for size in sizes if size is not None and not (isinstance(size, int) and size < 0))
    is_word = dtype is None and len(shape) == 1 and isinstance(value, str)
    if len(shape) != len(parts) or (is_word and isinstance(shape[0], str)) or value == "":
        raise UsageError(f"cannot read the shape {value!r} of {name}; write it like 1x128xi64 or ?x64xf32")
    return Shaped(dtype, shape)
