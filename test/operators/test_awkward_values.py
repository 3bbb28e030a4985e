"""Operations on the awkward values of every dtype, each element judged against its own size."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxkiln
from fxkiln._graph.specs import DTYPES


def named(names):
    return {name: getattr(torch, name) for name in names.split()}


def unary(functions):
    return {name: lambda x, y, function=function: function(x) for name, function in functions.items()}


COMMON = (
    named("add mul maximum minimum eq lt ge logical_and logical_xor div")
    | unary(named("logical_not signbit isnan"))
    | {
        "amax": lambda x, y: x.amax(1),
        "argmin": lambda x, y: x.double().argmin(1),
        "any": lambda x, y: x.any(1),
        "sort": lambda x, y: y.sort(stable=True, descending=True).indices,
        "where": lambda x, y: torch.where(x > y, x, y).T,
        "to_f32": lambda x, y: x.float(),
        "to_bool": lambda x, y: x.bool(),
        "scalar": lambda x, y: x * 3 + 1.5,
    }
)
NUMBERS = (
    named("sub")
    | unary(named("abs neg sign relu"))
    | {"clamp": lambda x, y: x.clamp(1, 100), "square": lambda x, y: x**2}
)
INTEGERS = named("bitwise_and bitwise_xor bitwise_left_shift bitwise_right_shift") | {
    "not": lambda x, y: ~x,
    "floor_divide": lambda x, y: x // (y | 2).masked_fill(y == -1, 2),
    "remainder": lambda x, y: x % (y | 2).masked_fill(y == -1, 2),
    "fmod": lambda x, y: x.fmod(7),
    "power": lambda x, y: x ** (y & 7),
    "sum": lambda x, y: y.sum(1),
    "cumsum": lambda x, y: y.cumsum(1),
    "matmul": lambda x, y: x @ y,
    "to_i8": lambda x, y: x.to(torch.int8),
}
ROUNDINGS = unary(named("floor ceil round trunc isinf")) | {
    "to_f16": lambda x, y: x.half(),
    "to_bf16": lambda x, y: x.bfloat16(),
}
FUNCTIONS = (
    unary(named("sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p asin acos atan sinh cosh tanh"))
    | unary(named("asinh acosh atanh erf erfc sigmoid") | {"silu": F.silu, "softplus": F.softplus})
    | unary(named("sin cos tan"))
    | named("atan2 pow copysign")
    | {
        name: lambda x, y, f=f: f(x.clamp(-1e9, 1e9), y.masked_fill(y.abs() < 1e-6, 0))
        for name, f in named("fmod remainder").items()
    }
)
OPERATIONS = {
    "bool": COMMON,
    **dict.fromkeys(["u8", "i8", "i16", "i32", "i64"], COMMON | NUMBERS | INTEGERS),
    **dict.fromkeys(["f16", "bf16"], COMMON | NUMBERS | ROUNDINGS),
    **dict.fromkeys(["f32", "f64"], COMMON | NUMBERS | ROUNDINGS | FUNCTIONS),
}
RELATIVE_ERROR = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 3e-5, torch.float64: 1e-12}


def awkward(dtype):
    """Every pair of some awkward values, as two square tensors."""
    if dtype.is_floating_point:
        sizes = [0, 1e-20, 1e-4, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 9.7, 80, 1e4, 1e30, math.inf]
        values = torch.tensor([math.nan, *sizes, *(-float(size) for size in sizes)], dtype=torch.float64)
    else:
        limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
        values = torch.tensor([0, 1, -1, 2, -3, 7, 8, 31, 64, 100, -100, limits.min, limits.max])
    return tuple(grid.clone() for grid in torch.meshgrid([values.to(dtype)] * 2, indexing="ij"))


def everything(dtype):
    return lambda x, y: {name: function(x, y) for name, function in OPERATIONS[dtype].items()}


@pytest.fixture(scope="module")
def module():
    return fxkiln.compile(
        {name: fxkiln.capture(everything(name), awkward(DTYPES[name])) for name in OPERATIONS}
    )


@pytest.mark.parametrize("dtype", OPERATIONS)
def test_matches_eager(dtype, module):
    x, y = awkward(DTYPES[dtype])
    got, problems = module[dtype](x, y), []
    for name, want in everything(dtype)(x, y).items():
        assert (got[name].dtype, got[name].shape) == (want.dtype, want.shape), name
        wrong = got[name] != want
        if want.is_floating_point():
            # Results below the normal range may be flushed to zero.
            least = 100 * torch.finfo(want.dtype).tiny * (want.dtype != torch.float16)
            wrong = ~torch.isclose(got[name], want, RELATIVE_ERROR[want.dtype], least, equal_nan=True)
        for at in map(tuple, wrong.nonzero()[:3].tolist()):
            problems.append(f"{name}({x[at]}, {y[at]}): got {got[name][at]}, expected {want[at]}")
    assert not problems, "\n".join(problems)
