"""Results that must be exact, on a device that takes every liberty that Vulkan allows."""

import io
import math

import pytest
import torch
from iree.compiler import ir

import fxkiln


def emit(name, operands, kind=None, **attributes):
    return ir.Operation.create(name, [kind or operands[0].type], operands, attributes).result


def like(value, element):
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType.get(value.type.shape, element) if is_vector else element


def with_bits(name, value, number):
    """Applies an integer operation to the bits of a float."""
    scalar = value.type.element_type if isinstance(value.type, ir.VectorType) else value.type
    kind = like(value, ir.IntegerType.get_signless(scalar.width))
    literal = f"dense<{number}>" if isinstance(kind, ir.VectorType) else number
    operand = emit("arith.constant", [], kind, value=ir.Attribute.parse(f"{literal} : {kind}"))
    return emit("arith.bitcast", [emit(name, [emit("arith.bitcast", [value], kind), operand])], value.type)


def make_inexact(op, error):
    """Division is `error` units in the last place off, fma rounds twice, and f16 rounds towards zero."""
    with ir.InsertionPoint(op), op.location:
        if op.name == "arith.divf":
            exact = emit("arith.divf", list(op.operands))
            off = with_bits("arith.addi", exact, error)
            # Zero and infinity stay: one of these two is then a NaN.
            beyond = with_bits("arith.addi", exact, -error)
            is_number = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 7)
            test = emit(
                "arith.cmpf", [off, beyond], like(off, ir.IntegerType.get_signless(1)), predicate=is_number
            )
            op.result.replace_all_uses_with(emit("spirv.Select", [test, off, exact], off.type))
        elif op.name == "spirv.GL.Fma":
            x, y, z = op.operands
            op.result.replace_all_uses_with(emit("arith.addf", [emit("arith.mulf", [x, y]), z]))
        elif op.name == "arith.truncf" and "f16" in str(op.result.type):
            op.operands[0] = with_bits("arith.andi", op.operands[0], -(1 << 13))


def on_inexact_device(function, args, target, error):
    lowered = fxkiln.capture(function, args).lower(target)
    with ir.Context():
        module, ops, bytecode = ir.Module.parse(lowered.mlir), [], io.BytesIO()
        module.operation.walk(lambda op: ops.append(op) or ir.WalkResult.ADVANCE)
        for op in ops:
            make_inexact(op, error)
        module.operation.write_bytecode(bytecode)
    lowered._bytecode = bytecode.getvalue()
    return lowered.compile().load()(*args)


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def divisions(x, y):
    return x % y, x.fmod(y), x // y, x.div(y, rounding_mode="trunc"), (x / y).floor(), x % 0.3, 77 // y


def awkward_pairs(dtype, count):
    """Multiples, their neighbours, and quotients of every size."""
    torch.manual_seed(0)
    whole = torch.arange(1, count + 1, dtype=dtype)
    y = torch.randn(count, dtype=dtype) * 2.0 ** torch.randint(-20, 20, (count,))
    near = y * torch.randint(-(2**20), 2**20, (count,))
    far = torch.randn(count, dtype=dtype) * 2.0 ** torch.randint(-30, 90, (count,))
    special = torch.cartesian_prod(
        *[torch.tensor([0, 3, -3, math.inf, -math.inf, math.nan], dtype=dtype)] * 2
    )
    return (
        torch.cat([whole, whole * 7, near, near.nextafter(y), far, special[:, 0]]),
        torch.cat([whole, -whole, y, y, y, special[:, 1]]),
    )


@pytest.mark.parametrize(
    ("dtype", "count", "error"),
    [(torch.float32, 1000, -2), (torch.float32, 999, 2), (torch.float64, 1000, -2)],
)
def test_remainders_and_whole_quotients(vulkan, dtype, count, error):
    pairs = awkward_pairs(dtype, count)
    assert_identical(on_inexact_device(divisions, pairs, vulkan, error), divisions(*pairs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_and_whole_quotients_on_cuda(cuda, dtype):
    pairs = awkward_pairs(dtype, 200)
    assert_identical(fxkiln.compile(divisions, pairs, target=cuda)(*pairs), divisions(*pairs))


def test_f16_rounds_to_nearest_even(vulkan):
    halves = torch.arange(0x7C00, dtype=torch.int16).view(torch.float16).float()
    ties = (halves + halves.roll(-1).index_fill(0, torch.tensor(-1), 2**16)) / 2
    x = torch.cat([halves, ties, -ties, ties.nextafter(halves), ties.nextafter(ties * 2)])
    x = torch.cat([x, torch.tensor([1e30, math.inf, -math.inf, math.nan])])

    def narrowed(x):
        return x.half(), x.half().float() * 3

    assert_identical(on_inexact_device(narrowed, (x,), vulkan, 0), narrowed(x))


def test_large_f64_values_are_rounded(vulkan):
    x = torch.tensor(
        [0.3, 0.5, 1.5, 2**25 + 0.5, 2**30 + 0.75, 2**40 + 1.5, 2**60, math.inf], dtype=torch.float64
    )

    def rounded(x):
        return x.trunc(), x.round(), (-x).trunc(), (-x).round()

    assert_identical(fxkiln.compile(rounded, (x,), target=vulkan)(x), rounded(x))
