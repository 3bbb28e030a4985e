"""A program that parses MLIR from standard input and describes its operations as JSON.

It runs in a process of its own, by path, so that a crash of the native parser is only an error.
"""

import base64
import json
import sys
from typing import Any

from iree.compiler import ir  # type: ignore[import-untyped, unused-ignore]


def _position(location: Any) -> list[int]:
    parts = str(location).rstrip(")").split(" to ")[0].split(":")
    return [int(parts[-2]), int(parts[-1])] if len(parts) >= 3 and parts[-1].isdigit() else [0, 0]


def _elements(attribute: Any) -> dict[str, Any]:
    shaped = ir.RankedTensorType(attribute.type)
    described: dict[str, Any] = {"dtype": str(shaped.element_type), "shape": list(shaped.shape)}
    if not isinstance(attribute, ir.DenseElementsAttr):
        return described | {"text": str(attribute).rpartition(" : ")[0]}
    if attribute.is_splat:
        return described | {"splat": _attribute(attribute.get_splat_value())}
    if described["dtype"] not in ("i1", "bf16"):
        return described | {"bytes": base64.b64encode(memoryview(attribute).tobytes()).decode()}  # type: ignore[arg-type]
    return described | {"text": str(attribute).rpartition(" : ")[0]}


def _attribute(attribute: Any) -> Any:
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, ir.ArrayAttr):
        return [_attribute(item) for item in attribute]
    if isinstance(attribute, ir.DictAttr):
        return {attribute[i].name: _attribute(attribute[i].attr) for i in range(len(attribute))}
    if isinstance(getattr(attribute, "type", None), ir.RankedTensorType):
        return _elements(attribute)
    return str(attribute)


def _block(block: Any, numbers: dict[Any, int]) -> dict[str, Any]:
    arguments = [
        [numbers.setdefault(value, len(numbers)), str(value.type), *_position(value.location)]
        for value in block.arguments
    ]
    return {"arguments": arguments, "ops": [_operation(op.operation, numbers) for op in block.operations]}


def _operation(op: Any, numbers: dict[Any, int]) -> list[Any]:
    return [
        op.name,
        _position(op.location)[0],
        [numbers.setdefault(value, len(numbers)) for value in op.operands],
        [numbers.setdefault(value, len(numbers)) for value in op.results],
        [str(value.type) for value in op.results],
        {name: _attribute(op.attributes[name]) for name in op.attributes},
        [_block(block, numbers) for region in op.regions for block in region.blocks],
    ]


def describe(text: bytes) -> dict[str, Any]:
    with ir.Context() as context:
        context.allow_unregistered_dialects = True
        try:
            module = ir.Module.parse(text)
        except ir.MLIRError as error:
            first = error.error_diagnostics[0] if error.error_diagnostics else None
            if first is None:
                return {"error": str(error), "line": 0}
            return {"error": first.message, "line": _position(first.location)[0]}
        return {"block": _block(module.body, {})}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(describe(sys.stdin.buffer.read())))
