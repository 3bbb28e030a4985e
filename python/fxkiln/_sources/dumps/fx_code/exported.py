"""The signature and ranges that follow the code of a printed ExportedProgram."""

import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ...._base.errors import ReadError
from ...._base.signature import Symbol
from .. import brackets
from ..literals import UNKNOWN, named_constant
from ..program import Attribute, Fixed, Ref, Shaped, SourceProgram, Statement, truncated
from ..sizes import parse_size
from .blocks import Function

_WEIGHT_KINDS = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
_BLOCK_ENTRY = re.compile(r"([^:]{0,300}): ([A-Z_]++)(?: target='([^']*+)')?(?: persistent=\w++)?$")
_SPEC = re.compile(
    r"kind=<\w++\.(\w++): ?\d++>,\s*+arg=\w++\((?:name=['\"](\w*+)['\"])?(?:,? ?value=([^()]*+))?[^()]*+\),"
    r"\s*+target=(?:['\"]([^'\"]*+)['\"]|None)"
)
_RANGE = re.compile(r"(?:VR\[|ValueRanges\(lower=|RangeConstraint\(min_val=)([^,]++), (?:\w++=)?([^,)\]]++)")
_NO_BOUND = 2**62


@dataclass(frozen=True)
class _Spec:
    kind: str
    name: str
    target: str | None = None
    value: str | None = None


def read_export_signature(function: Function, program: SourceProgram) -> None:
    following = function.source.following(function.end, function.context_end)
    lines = (line._replace(text=line.text.strip()) for line in following if line.text.strip())
    first = next(lines, None)
    if first is None or not first.text.lower().startswith(("graph signature:", "range constraints:")):
        return
    trailer = [first, *islice(lines, 2 * (len(program.parameters) + len(program.statements)) + 100)]
    end = next(
        (i for i, line in enumerate(trailer) if line.text.startswith(("Range con", "Symbol to"))), None
    )
    if end is not None:
        _ranges(trailer[end].text, program)
    if end == 0:
        return
    if "ExportGraphSignature(" in first.text:
        text = "".join(line.text for line in trailer[:end])
        inputs, outputs = _listed_specs(text) if "input_specs=" in text else _mapped_specs(text, program)
    else:
        inputs, outputs = _block_specs([line.text for line in trailer[1:]])
    results = list(program.result) if isinstance(program.result, list | tuple) else [program.result]
    if len(inputs) != len(program.parameters) or len(outputs) != len(results):
        raise truncated("the graph signature does not list every input and output", first.number)
    holders = _lift_weights(inputs, program, first.number)
    _write_back(outputs, results, holders, program, first.number)


def _block_specs(lines: list[str]) -> tuple[list[_Spec], list[_Spec]]:
    inputs: list[_Spec] = []
    outputs: list[_Spec] = []
    current = inputs
    for text in lines:
        if text == "# outputs":
            current = outputs
        elif entry := _BLOCK_ENTRY.match(text):
            # Comments may have been stripped, so the kind decides as well.
            is_output = entry[2].endswith(("OUTPUT", "MUTATION")) or entry[2].startswith("GRADIENT")
            (outputs if is_output else current).append(_Spec(entry[2], entry[1], entry[3]))
        elif not text.startswith("#"):
            break
    return inputs, outputs


def _listed_specs(text: str) -> tuple[list[_Spec], list[_Spec]]:
    def specs(part: str) -> list[_Spec]:
        return [_Spec(spec[1], spec[2] or "", spec[4], spec[3]) for spec in _SPEC.finditer(part)]

    inputs, _, outputs = text.partition("output_specs=")
    return specs(inputs), specs(outputs)


def _mapped_specs(text: str, program: SourceProgram) -> tuple[list[_Spec], list[_Spec]]:
    """PyTorch 2.1 maps names to targets, and lists nothing in order."""

    def mapping(field: str) -> dict[str, str]:
        found = re.search(field + r"=\{([^{}]*+)\}", text)
        return dict(re.findall(r"'(\w++)': ?'([^']*+)'", found[1])) if found else {}

    weights = mapping("inputs_to_parameters") | mapping("inputs_to_buffers")
    mutations = mapping("buffers_to_mutate")
    inputs = [
        _Spec("PARAMETER" if p.name in weights else "USER_INPUT", p.name, weights.get(p.name))
        for p in program.parameters
    ]
    results = program.result if isinstance(program.result, list | tuple) else [program.result]
    outputs = [_Spec("BUFFER_MUTATION", name, target) for name, target in mutations.items()]
    return inputs, outputs + [_Spec("USER_OUTPUT", "")] * (len(results) - len(outputs))


def _lift_weights(inputs: list[_Spec], program: SourceProgram, line: int) -> dict[str, Ref]:
    """Turn the inputs that belong to the model into attributes. Returns what mutations may name."""
    holders, kept, reads = {}, [], []
    for spec, parameter in zip(inputs, program.parameters, strict=True):
        holders[parameter.name] = Ref(parameter.name)
        if spec.kind in _WEIGHT_KINDS and spec.target:
            declared = parameter.type if isinstance(parameter.type, Shaped) else None
            program.attributes[spec.target] = Attribute(parameter.line, declared, aliases=(parameter.name,))
            reads.append(Statement(parameter.name, "get_attr", spec.target, (), {}, parameter.line, declared))
            holders[spec.target] = Ref(parameter.name)
        elif spec.kind == "USER_INPUT":
            if spec.value is not None and parameter.type is None:
                parameter.type = Fixed(_constant(spec.value))
            kept.append(parameter)
        else:
            raise ReadError(
                f"{parameter.name} is an input of kind {spec.kind}, which is not supported", line=line
            )
    program.parameters = kept
    program.statements[:0] = reads
    return holders


def _constant(text: str) -> Any:
    if (constant := named_constant(text)) is not UNKNOWN:
        return constant
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            continue
    return text.strip("'\"")


def _write_back(
    outputs: list[_Spec], results: list[Any], holders: dict[str, Ref], program: SourceProgram, line: int
) -> None:
    """An exported graph returns the new values of what it mutates; the user never sees those."""
    pairs = list(zip(outputs, results, strict=True))
    updates = [(spec, value) for spec, value in pairs if spec.kind.endswith("MUTATION")]
    if not updates:
        return

    def snapshot(value: Any) -> Any:
        # A later write must not change a value that is the old contents of a mutated tensor.
        return program.add("new", "call_function", "torch.ops.aten.clone.default", (value,), line=line)

    updates = [(spec, snapshot(value)) for spec, value in updates]
    program.result = tuple(value for spec, value in pairs if not spec.kind.endswith("MUTATION"))
    overwritten = {holders.get(spec.target or "") for spec, _ in updates}
    views = {statement.name for statement in program.statements if isinstance(statement.type, Shaped)}
    program.result = tuple(
        snapshot(value) if isinstance(value, Ref) and (value in overwritten or value.name in views) else value
        for value in program.result
    )
    for spec, value in updates:
        if spec.target not in holders:
            raise ReadError(f"the signature mutates {spec.target!r}, which is not an input", line=line)
        program.add(
            "update",
            "call_function",
            "torch.ops.aten.copy_.default",
            (holders[spec.target], value),
            line=line,
        )


def _ranges(text: str, program: SourceProgram) -> None:
    for entry in brackets.split(text.partition("{")[2].rpartition("}")[0], ","):
        key, _, bounds = entry.partition(": ")
        size, match = parse_size(key), _RANGE.match(bounds)
        if not (isinstance(size, str) and size.isidentifier()) or match is None:
            continue  # The range of a derived size follows from that of its symbol.
        lower, upper = parse_size(match[1]), parse_size(match[2])
        # Export reports a lower bound of 2 for sizes that it lets be 1.
        minimum = lower if isinstance(lower, int) and (lower > 2 or lower == 0) else 1
        maximum = upper if isinstance(upper, int) and minimum <= upper < _NO_BOUND else None
        program.symbols[size] = Symbol(size, minimum, maximum)
