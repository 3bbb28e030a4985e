"""Cancels and merges views, so that the fusions see arithmetic next to arithmetic. Exact."""

from iree.compiler.ir import Operation, Value

from .rewrite import Builder, Pass, rule
from .torch_ir import constant, op_name, producer, same_shape, shape

_RESHAPES = ("aten.view", "aten.reshape", "aten._unsafe_view")
_PERMUTATIONS = ("aten.permute", "aten.t", "aten.transpose.int")


@rule(*_RESHAPES, "aten.expand", "aten.slice.Tensor", "aten.constant_pad_nd")
def whole_view(op: Operation, build: Builder) -> Value | None:
    x = op.operands[0]
    if op_name(op) == "aten.constant_pad_nd":
        amounts = constant(op.operands[1])
        return x if isinstance(amounts, list) and not any(amounts) else None
    return x if same_shape(x, op.result) else None


@rule("aten.slice_scatter")
def whole_scatter(op: Operation, build: Builder) -> Value | None:
    source = op.operands[1]
    return source if source.type == op.result.type and same_shape(source, op.result) else None


@rule(*_RESHAPES)
def reshape_of_reshape(op: Operation, build: Builder) -> Value | None:
    inner = producer(op.operands[0], *_RESHAPES)
    if inner is None:
        return None
    return build("aten.reshape", inner.operands[0], op.operands[1], like=op.result)


def _axes(op: Operation) -> list[int] | None:
    rank = len(shape(op.result))
    given = [constant(operand) for operand in list(op.operands)[1:]]
    dims = given[0] if op_name(op) == "aten.permute" else given or [0, -1]
    if not isinstance(dims, list) or not all(isinstance(dim, int) for dim in dims):
        return None
    if op_name(op) == "aten.permute" or rank == 0:
        return [dim % rank for dim in dims[:rank]]
    first, second = (dim % rank for dim in dims)
    return [{first: second, second: first}.get(axis, axis) for axis in range(rank)]


@rule(*_PERMUTATIONS)
def permutation(op: Operation, build: Builder) -> Value | None:
    x, axes = op.operands[0], _axes(op)
    if axes is None:
        return None
    if axes == sorted(axes):
        return x
    inner = producer(x, *_PERMUTATIONS)
    if inner is None or (inner_axes := _axes(inner)) is None:
        return None
    return build("aten.permute", inner.operands[0], [inner_axes[axis] for axis in axes], like=op.result)


PASS = Pass("simplify-layout", rules=[whole_view, whole_scatter, reshape_of_reshape, permutation])
