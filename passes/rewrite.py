"""What a pass on MLIR is, and what its rules build with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from iree.compiler import ir

from .._base.report import Report
from .codegen.backend import Backend
from .loops.program import Program
from .step import Decline, Step
from .torch_ir import SHAPES_ATTRIBUTE, Shape, dtype, shape, tensor_type


class Builder:
    """Creates torch-dialect operations at the current insertion point. Python values become constants."""

    def __call__(self, name: str, *operands: Any, like: ir.Value, element: str | None = None) -> ir.Value:
        """An operation whose result has the shape of `like`, and its dtype unless `element` is given."""
        return self.many(name, operands, [(shape(like), element or dtype(like))])[0]

    def many(
        self, name: str, operands: Sequence[Any], results: Sequence[tuple[Shape, str]]
    ) -> list[ir.Value]:
        attributes: dict[str, ir.Attribute] = {}
        if any(isinstance(size, str) for sizes, _ in results for size in sizes):
            spelled = [ir.StringAttr.get(", ".join(map(str, sizes))) for sizes, _ in results]
            attributes[SHAPES_ATTRIBUTE] = ir.ArrayAttr.get(spelled)
        name = f"torch.{name}"
        if not ir.Context.current.is_registered_operation(name):  # type: ignore[union-attr]
            attributes["name"], name = ir.StringAttr.get(name), "torch.operator"
        types = [tensor_type(*result) for result in results]
        return list(ir.Operation.create(name, types, [self.value(o) for o in operands], attributes).results)

    def value(self, operand: Any) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        if isinstance(operand, list):
            items = [self.value(item) for item in operand]
            listed = ir.Type.parse("!torch.list<int>")
            return ir.Operation.create("torch.prim.ListConstruct", [listed], items).result
        kind = "none" if operand is None else type(operand).__name__
        attributes = {} if operand is None else {"value": _attribute(operand)}
        return ir.Operation.create(
            f"torch.constant.{kind}", [ir.Type.parse(f"!torch.{kind}")], attributes=attributes
        ).result


def _attribute(value: bool | int | float | str) -> ir.Attribute:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.FloatAttr.get(ir.F64Type.get(), value) if isinstance(value, float) else ir.StringAttr.get(value)


RuleFunction: TypeAlias = Callable[[ir.Operation, Builder], ir.Value | Decline | None]


@dataclass(frozen=True)
class Rule:
    """`function` returns what replaces an operation's one result, or None if it is not its pattern."""

    roots: tuple[str, ...]
    function: RuleFunction


def rule(*roots: str) -> Callable[[RuleFunction], Rule]:
    """`roots` are operations as FX spells them, without a default overload."""
    return lambda function: Rule(roots, function)


@dataclass(frozen=True)
class Pass(Step):
    """Works on the torch dialect: either `rules`, applied until none matches, or a `check`."""

    rules: Sequence[Rule] = ()
    check: Callable[[ir.Module], None] | None = None
    optional: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class Lowering(Step):
    """Takes the torch dialect to the loop IR."""

    run: Callable[[ir.Module], list[Program]]


@dataclass(frozen=True)
class Emission(Step):
    """Takes the loop IR to the stream dialect. The flag says whether kernels record when they start."""

    run: Callable[[Sequence[Program], Backend, bool, Report], ir.Module]
