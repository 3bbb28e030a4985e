"""The grammar of torch-dialect MLIR, in value form and as a TorchScript object graph.

Calls are inlined. Lists, tuples, modules and conditions exist only while reading.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...._base.errors import ReadError
from ...._base.signature import Symbol
from .. import limits
from ..inference.engine import Inference
from ..literals import CPU
from ..overrides import apply_shapes, sizes_of
from ..program import (
    Attribute,
    Integer,
    Kind,
    Ref,
    Shaped,
    SourceProgram,
    abridged,
    check_size,
    map_leaves,
    refs,
)
from ..sizes import parse_size, substitute
from .blocks import Module
from .calls import call_for
from .syntax import Block, Op, parse_module, tensor_literal, tensor_type

_CASTS = (
    "torch.derefine",
    "torch.tensor_static_info_cast",
    "torch.prim.unchecked_cast",
    "builtin.unrealized_conversion_cast",
    "tensor.cast",
)
_ENDS = ("func.return", "util.return", "torch.prim.If.yield", "torch.prim.Loop.condition")
_LITERALS = ("torch.vtensor.literal", "torch.tensor.literal", "torch.tensor", "arith.constant")


@dataclass(eq=False)
class _Object:
    class_name: str
    slots: dict[str, Any]
    path: str | None = None


@dataclass(eq=False)
class _Tensor:
    """A literal. It becomes a weight on first use, when its path among the modules is known."""

    name: str | None
    label: str
    attribute: Attribute
    ref: Ref | None = None


@dataclass
class _Frame:
    values: dict[int, Any] = field(default_factory=dict)
    depth: int = 0


def parse_mlir(module: Module, entry: str | None, shapes: Mapping[str, Any]) -> SourceProgram:
    """`shapes` decides the branches that depend on the types of the inputs."""
    return _Interpreter(module, shapes).run(entry)


class _Interpreter:
    def __init__(self, module: Module, shapes: Mapping[str, Any]) -> None:
        self._shapes = shapes
        self._module = module
        self._program = SourceProgram(module.line, spelled_out=len(module.lines))
        self._functions: dict[str, Op] = {}
        self._methods: dict[tuple[str, str], str] = {}
        self._globals: dict[str, Any] = {}
        self._objects: list[_Object] = []
        self._numbers: dict[Ref, Any] = {}
        self._tensors: set[Ref] = set()
        self._of_sizes: set[Ref] = set()
        self._inference: Inference | None = None
        self._is_dynamic = False
        self._prints: dict[str, None] = {}

    def run(self, entry: str | None) -> SourceProgram:
        self._block(parse_module(self._module), _Frame())
        root = self._objects[-1] if self._objects else None
        if root is not None:
            self._name_slots(root, "", 0)
            entry = self._methods.get((root.class_name, "forward"))
        function = self._functions.get(entry or "")
        if function is None or not function.blocks:
            raise ReadError("the module has no function to run, nor a forward method", line=self._module.line)
        program = self._program
        arguments: list[Any] = []
        bounds = function.attributes.get("arg_attrs") or []
        for index, argument in enumerate(function.blocks[0].arguments):
            if argument.type.startswith("!torch.nn.Module"):
                arguments.append(root or self._refuse(function, "the module's object graph is cut off"))
                continue
            text = bounds[index].get("torch.type_bound", argument.type) if bounds else argument.type
            declared = Integer() if text == "!torch.int" else tensor_type(str(text), argument.name)
            name = f"arg{argument.name}" if argument.name[0].isdigit() else argument.name
            arguments.append(program.add_parameter(name, function.line, declared))
            if "tensor" in argument.type:
                self._tensors.add(arguments[-1])
        results = self._call(function.attributes["sym_name"], arguments, function, _Frame())
        program.result_line = function.blocks[0].ops[-1].line
        program.result = self._plain(results[0] if len(results) == 1 else tuple(results), function)
        if self._prints:
            program.notes.append(f"skipped print statements (lines {abridged(list(self._prints), 12)})")
        return program

    def _refuse(self, op: Op, reason: str) -> Any:
        raise ReadError(reason, line=op.line)

    def _name_slots(self, module: _Object, path: str, depth: int) -> None:
        module.path = path
        for name, value in module.slots.items():
            if isinstance(value, _Object) and value.path is None and depth < limits.NESTING:
                self._name_slots(value, f"{path}{name}.", depth + 1)
            elif isinstance(value, _Tensor) and value.name is None:
                value.name = path + name

    def _call(self, name: Any, arguments: list[Any], op: Op, frame: _Frame) -> list[Any]:
        function = self._functions.get(name) if isinstance(name, str) else None
        if function is None or len(function.blocks) != 1:
            raise ReadError(f"the module does not hold a body for the function {name}", line=op.line)
        return self._enter(function.blocks[0], arguments, op, _Frame({}, frame.depth))

    def _enter(self, block: Block, arguments: list[Any], op: Op, frame: _Frame) -> list[Any]:
        if frame.depth >= 2 * limits.NESTING or len(arguments) != len(block.arguments):
            self._refuse(op, "this call has the wrong number of arguments, or calls nest too deeply")
        frame.values.update(zip((argument.number for argument in block.arguments), arguments, strict=True))
        return self._block(block, _Frame(frame.values, frame.depth + 1))

    def _block(self, block: Block, frame: _Frame) -> list[Any]:
        for op in block.ops:
            if any(number not in frame.values for number in op.operands):
                self._refuse(op, "a value is used before it is defined")
            operands = [frame.values[number] for number in op.operands]
            if op.name in _ENDS:
                self._program.reserve(op.line)
                return operands
            results = self._structure(op, operands, frame)
            if results is None:
                results = self._computation(op, operands)
            if len(results) < len(op.results):
                self._refuse(op, f"{op.name} does not give {len(op.results)} results here")
            frame.values.update(zip(op.results, results, strict=False))
        return []

    def _structure(self, op: Op, operands: list[Any], frame: _Frame) -> list[Any] | None:
        """Runs an op that computes no tensor; None for any other."""
        attributes, name = op.attributes, op.name.removeprefix("torch.").removeprefix("prim.")
        match name, operands:
            case "builtin.module", []:
                return self._block(op.blocks[0], frame)
            case "func.func" | "util.func", []:
                self._functions[attributes["sym_name"]] = op
            case "class_type", []:
                for member in op.blocks[0].ops:
                    if member.name == "torch.method":
                        self._methods[attributes["sym_name"], member.attributes["name"]] = member.attributes[
                            "function"
                        ]
            case "nn_module", []:
                slots = {
                    m.attributes["name"]: frame.values.get(m.operands[0])
                    for m in op.blocks[0].ops
                    if m.operands
                }
                self._objects.append(_Object(op.types[0].split('"')[1], slots))
                return [self._objects[-1]]
            case "util.global", []:
                self._globals[attributes["sym_name"]] = self._global(op)
            case "util.global.load", []:
                return [
                    self._globals.get(attributes["global"]) or self._refuse(op, "this global is not defined")
                ]
            case "constant.none" | "Uninitialized", []:
                return [None]
            case "constant.device" | "device", _:
                return [CPU]
            case "GetAttr", [_Object() as module] if attributes["name"] in module.slots:
                return [module.slots[attributes["name"]]]
            case "CallMethod", [_Object() as module, *_]:
                return self._call(
                    self._methods.get((module.class_name, attributes["name"])), operands, op, frame
                )
            case "func.call" | "util.call", _:
                return self._call(attributes["callee"], operands, op, frame)
            case "func.call_indirect", [function, *arguments]:
                return self._call(function, arguments, op, frame)
            case "ListConstruct", _:
                return [check_size(operands, op.line)]
            case "TupleConstruct", _:
                return [check_size(tuple(operands), op.line)]
            case "ListUnpack" | "TupleUnpack", [whole]:
                return [self._item(op, whole, index) for index in range(len(op.results))]
            case "TupleIndex", [whole, index]:
                return [self._item(op, whole, index)]
            case "If", [condition]:
                return self._enter(self._branch(op, condition), [], op, frame)
            case "Loop", [count, proceed, *carried]:
                for step in range(self._static(op, count)):
                    if not self._static(op, proceed):
                        break
                    proceed, *carried = self._enter(op.blocks[0], [step, *carried], op, frame)
                return carried
            case "RaiseException", _:
                self._refuse(op, "with these input types, the graph raises an exception here")
            case "Print", _:
                self._prints[str(op.line)] = None
            case "symbolic_int", []:
                return [self._symbol(op)]
            case "bind_symbolic_shape", [tensor, *symbols]:
                self._bind_shape(op, tensor, symbols)
            case _ if op.name in _LITERALS and isinstance(attributes.get("value"), dict):
                literal_name, attribute = tensor_literal(attributes["value"], self._module, op.line)
                return [_Tensor(literal_name, op.label, attribute)]
            case _ if op.name.startswith(("torch.constant.", "func.constant", "arith.constant")):
                return [attributes.get("value")]
            case _ if op.name in _CASTS or op.name.startswith("torch_c."):
                return operands
            case _:
                return None
        return []

    def _computation(self, op: Op, operands: list[Any]) -> list[Any]:
        name = str(op.attributes.get("name")) if op.name == "torch.operator" else op.name
        name = name.removeprefix("torch.")
        if name == "aten.append.t" and len(operands) == 2 and isinstance(operands[0], list):
            operands[0].append(operands[1])
            return [check_size(operands[0], op.line)]
        operands = self._plain(operands, op)
        match name.split(".")[:2], operands:
            case ["copy", _], [tensor]:
                return [self._emit(op, "call_function", "torch.ops.aten.clone.default", (tensor,))]
            case ["overwrite", "tensor"], [value, tensor]:
                return [self._emit(op, "call_function", "torch.ops.aten.copy_.default", (tensor, value))]
            case ["runtime", "assert"], [condition]:
                return [self._emit(op, "call_function", "torch._check", (condition,))]
            case ["prim", "dtype"], [tensor]:
                return [self._emit(op, "call_function", "getattr", (tensor, "dtype"))]
            case ["prim", "NumToTensor"], [number]:
                tensor = self._emit(op, "call_function", "torch.tensor", (number,))
                self._numbers[tensor] = number
                return [tensor]
            case ["aten", "Int" | "IntImplicit" | "ScalarImplicit"], [Ref() as tensor] if (
                tensor in self._numbers
            ):
                return [self._numbers[tensor]]
            case ["aten", "__is__" | "__isnot__" as test], [left, right]:
                return [(left == right) == (test == "__is__")]
            case ["aten", "__getitem__"], [whole, index]:
                return [self._item(op, whole, index)]
            case ["aten", "len"], [list() as items]:
                return [len(items)]
            case ["aten", "add"], [left, right] if name.endswith(".t"):
                both = [self._emit(op, "call_function", "tuple", (part,)) for part in (left, right)]
                return [self._emit(op, "call_function", "operator.add", tuple(both))]
            case ["aten", "__range_length"], [_, _, _]:
                start, stop, step = (self._static(op, operand) for operand in operands)
                return [
                    max(0, -((start - stop) // step)) if step else self._refuse(op, "a range's step is 0")
                ]
            case ["aten", "__derive_index"], [_, _, _]:
                index, start, step = (self._static(op, operand) for operand in operands)
                return [start + index * step]
            case ["aten", "format" | "warn" | "str"], _:
                return [""]
        takes_tensors = any(ref in self._tensors for ref in refs(operands))
        gives_tensors = any("tensor" in text for text in op.types)
        result = self._emit(op, *call_for(name, operands, takes_tensors, gives_tensors, op.line))
        if len(op.results) <= 1:
            return [result]
        return [self._item(replace(op, types=[text]), result, index) for index, text in enumerate(op.types)]

    def _emit(self, op: Op, kind: Kind, target: str, args: tuple[Any, ...], kwargs: Any = None) -> Ref:
        declared = tensor_type(op.types[0], "size") if len(op.types) == 1 else None
        if declared is not None and not all(isinstance(size, int) for size in declared.shape):
            declared = None
        label = f"v{op.label}" if op.label[0].isdigit() else op.label
        ref = self._program.add(label, kind, target, args, kwargs, line=op.line, type=declared)
        if any("tensor" in text for text in op.types):
            self._tensors.add(ref)
        elif target in ("size", "numel") or any(operand in self._of_sizes for operand in refs(args)):
            self._of_sizes |= {ref} if target != "len" else set()
        return ref

    def _item(self, op: Op, whole: Any, index: Any) -> Any:
        if isinstance(whole, list | tuple) and isinstance(index, int) and -len(whole) <= index < len(whole):
            return whole[index]
        return self._emit(op, "call_function", "operator.getitem", self._plain((whole, index), op))

    def _plain(self, value: Any, op: Op) -> Any:
        """A copy of the value, with nothing in it that exists only while reading."""

        def plain(leaf: Any) -> Any:
            if isinstance(leaf, _Object):
                self._refuse(op, f"{op.name} on a module is not supported")
            return self._weight(leaf) if isinstance(leaf, _Tensor) else leaf

        return map_leaves(check_size(value, op.line), plain)

    def _weight(self, tensor: _Tensor) -> Ref:
        if tensor.ref is None:
            attributes, attribute = self._program.attributes, tensor.attribute
            name = tensor.name or f"literal_{tensor.label}"
            name = name if tensor.name or name not in attributes else f"{name}_line{attribute.line}"
            attribute.is_constant = tensor.name is None and attribute.value is not None
            attributes.setdefault(name, attribute)
            tensor.ref = self._program.add(name, "get_attr", name, line=attribute.line)
            self._tensors.add(tensor.ref)
        return tensor.ref

    def _global(self, op: Op) -> _Tensor:
        name, value = op.attributes["sym_name"], op.attributes.get("initial_value")
        if isinstance(value, dict):
            stored_name, attribute = tensor_literal(value, self._module, op.line)
            return _Tensor(
                stored_name if "parameter.named" in value.get("text", "") else name, name, attribute
            )
        return _Tensor(name, name, Attribute(op.line, tensor_type(str(op.attributes.get("type")), name)))

    def _branch(self, op: Op, condition: Any) -> Block:
        raises = [
            any(inner.name == "torch.prim.RaiseException" for inner in block.ops) for block in op.blocks
        ]
        if not isinstance(condition, Ref) or raises[0] == raises[1]:
            return op.blocks[0 if self._static(op, condition) else 1]
        # A check of the inputs: it holds for every size that the module accepts.
        test = self._emit(op, "call_function", "torch.sym_not", (condition,)) if raises[0] else condition
        self._emit(replace(op, types=[]), "call_function", "torch._check", (test,))
        return op.blocks[raises[0]]

    def _static(self, op: Op, value: Any) -> int:
        if isinstance(value, Ref):
            if self._inference is None:
                self._start_inference()
            assert self._inference is not None
            self._inference.deduce()
            value = (
                None
                if self._is_dynamic and value in self._of_sizes
                else self._inference.known_value(value.name)
            )
        if not isinstance(value, int):
            self._refuse(
                op, "this control flow depends on tensor values, or on sizes that only --shape can fix"
            )
        return int(value)

    def _start_inference(self) -> None:
        typed = replace(
            self._program, parameters=list(map(replace, self._program.parameters)), statements=[], symbols={}
        )
        names = {parameter.name for parameter in typed.parameters}
        apply_shapes(typed, {name: shape for name, shape in self._shapes.items() if name in names})
        typed.statements = self._program.statements
        self._is_dynamic = any(isinstance(size, str) for p in typed.parameters for size in sizes_of(p.type))
        self._inference = Inference(typed, {})

    def _symbol(self, op: Op) -> Any:
        attributes = op.attributes
        size = parse_size(str(attributes["symbol_name"]))
        if isinstance(size, str) and size.isidentifier():
            lower, upper = attributes["min_val"], attributes["max_val"]
            minimum = lower if lower > 2 else 1
            self._program.symbols[size] = Symbol(size, minimum, upper if minimum <= upper < 2**62 else None)
        return size

    def _bind_shape(self, op: Op, tensor: Any, symbols: list[Any]) -> None:
        parameter = self._program.parameter(tensor.name) if isinstance(tensor, Ref) else None
        if parameter is None or not isinstance(parameter.type, Shaped) or None in symbols:
            return
        results = str(op.attributes["shape_expressions"]).partition("-> (")[2].removesuffix(")>")
        results = re.sub(r"\bmod\b", "%", results.replace("floordiv", "//"))
        sizes = [parse_size(text) for text in results.split(",")]
        names = {f"s{index}": symbol for index, symbol in enumerate(symbols)}
        if len(sizes) == len(parameter.type.shape):
            pairs = zip(sizes, parameter.type.shape, strict=True)
            shape = tuple(old if new is None else substitute(new, names) for new, old in pairs)
            parameter.type = replace(parameter.type, shape=shape)
