"""Complex tensors, each traced as a real one whose last dimension holds the two parts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils import _pytree as pytree
from torch.utils._mode_utils import no_dispatch

from . import mutation
from .aliasing import is_view
from .registry import Refusal, overloads
from .rules import fourier
from .state import tracer

aten = torch.ops.aten
prims = torch.ops.prims

Parts = tuple[Tensor, Tensor]

_RULES: dict[Any, Callable[..., Any]] = {}
_SOURCES = {aten.view_as_complex.default, aten.complex.default, aten.polar.default, aten._fft_r2c.default}
# Linear over the reals, with no operand but complex tensors that is not an index or a size.
_PART_BY_PART = """alias detach clone view reshape _unsafe_view _reshape_alias permute transpose t expand
    squeeze unsqueeze slice select flip roll unfold diagonal repeat index index_select gather neg sum mean
    cumsum tril triu split split_with_sizes unbind lift_fresh_copy"""


def _is_complex(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dtype.is_complex
    return isinstance(value, complex) or (isinstance(value, torch.dtype) and value.is_complex)


def as_pairs(value: Any) -> Any:
    """A complex tensor as it crosses the boundary of a module. Anything else is unchanged."""
    return (
        torch.view_as_real(value.resolve_conj())
        if isinstance(value, Tensor) and value.is_complex()
        else value
    )


def involved(op: Any, operands: list[Any]) -> bool:
    return op in _SOURCES or any(map(_is_complex, operands))


def lower(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if (rule := _RULES.get(op)) is not None:
        return rule(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags and (functional := mutation.functional_form(op)) is not None:
        result = functional(*args, **kwargs)
        tracer().pairs[id(args[0])] = (args[0], tracer().pairs[id(result)][1])
        with no_dispatch():
            return args[0].as_strided_(result.shape, result.stride())
    if op._schema.is_mutable:
        raise Refusal("complex tensors cannot be updated in place")
    if op._can_decompose():
        return op.decompose(*args, **kwargs)
    if op.namespace == "aten" and op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    raise Refusal("it is not supported for complex tensors")


def _rule(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update({overload: function for op in ops for overload in overloads(op)})
        return function

    return register


@_rule(aten.view_as_complex)
def from_pairs(pairs: Tensor) -> Tensor:
    if pairs.dim() == 0 or pairs.shape[-1] != 2:
        raise RuntimeError("view_as_complex needs a last dimension of 2")
    result = tracer().recorder.blank(pairs.shape[:-1], pairs.dtype.to_complex())
    tracer().pairs[id(result)] = (result, pairs)
    return result


@_rule(aten.view_as_real)
def to_pairs(z: Tensor) -> Tensor:
    return aten.alias(tracer().pairs[id(z)][1])


@_rule(aten.complex)
def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return from_pairs(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _parts(value: Any, dtype: torch.dtype | None = None) -> Parts:
    """`dtype` is the complex type to promote to."""
    real = (dtype or value.dtype).to_real()
    if not isinstance(value, Tensor):
        parts = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
        return torch.full((), parts[0], dtype=real), torch.full((), parts[1], dtype=real)
    if not value.is_complex():
        return value.to(real), torch.zeros_like(value, dtype=real)
    pairs = to_pairs(value).to(real)
    return pairs[..., 0], pairs[..., 1]


def _part_by_part(op: Any, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("dtype") is not None or op is aten.view.dtype:
        raise Refusal("it is not supported for complex tensors")
    result = pytree.tree_map(joined, *(op(part, *args, **kwargs) for part in _parts(z)))
    if is_view(op):
        # The result is a copy, so a write to either would not reach the other.
        for tensor in (z, *pytree.tree_leaves(result)):
            tracer().recorder.value(to_pairs(tensor)).storage.frozen = True
    return result


for _name in _PART_BY_PART.split():
    for _op in overloads(getattr(aten, _name)):
        if not _op._can_decompose() or _name == "reshape":
            _RULES[_op] = functools.partial(_part_by_part, _op)


def _promoted(*operands: Any) -> list[Parts]:
    return [_parts(operand, torch.result_type(*operands)) for operand in operands]


@_rule(aten._to_copy, prims.convert_element_type)
def convert(x: Tensor, dtype: Any = None, **_: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype == torch.bool:
        return x != 0
    return joined(*_parts(x, dtype)) if dtype.is_complex else _parts(x)[0].to(dtype, copy=True)


@_rule(aten.cat.default)
def cat(tensors: list[Tensor], dim: int) -> Tensor:
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in tensors))
    real, imaginary = zip(*(_parts(part, dtype) for part in tensors), strict=True)
    return joined(torch.cat(real, dim), torch.cat(imaginary, dim))


@_rule(aten.constant_pad_nd)
def pad(z: Tensor, amounts: Any, value: Any) -> Tensor:
    fills = complex(value).real, complex(value).imag
    return joined(
        *(aten.constant_pad_nd(part, amounts, fill) for part, fill in zip(_parts(z), fills, strict=True))
    )


@_rule(aten.full.default)
def full(shape: Any, value: Any, *, dtype: Any, **_: Any) -> Tensor:
    return joined(*(part.expand(shape) for part in _parts(value, dtype or torch.complex64)))


_rule(aten.zeros.default, aten.empty.memory_format)(lambda shape, *, dtype, **_: full(shape, 0, dtype=dtype))
_rule(aten.zeros_like, aten.empty_like)(lambda z, *, dtype, **_: torch.zeros(z.shape, dtype=dtype or z.dtype))
_rule(aten.ones_like)(lambda z, *, dtype, **_: torch.full(z.shape, 1, dtype=dtype or z.dtype))
_rule(aten.scalar_tensor)(lambda value, *, dtype, **_: full((), value, dtype=dtype))


@_rule(aten.add.Tensor, aten.add.Scalar)
def add(x: Any, y: Any, alpha: Any) -> Tensor:
    (a, b), (c, d) = _promoted(x, y if alpha == 1 else y * alpha)
    return joined(a + c, b + d)


_rule(aten.sub.Tensor, aten.sub.Scalar)(lambda x, y, alpha: add(x, y, -alpha))
_rule(aten.rsub)(lambda x, y, alpha: add(y, x, -alpha))


def _bilinear(product: Callable[[Tensor, Tensor], Tensor], x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _promoted(x, y)
    if not _is_complex(x) or not _is_complex(y):
        return joined(product(a, c), product(b, c) if _is_complex(x) else product(a, d))
    return joined(product(a, c) - product(b, d), product(a, d) + product(b, c))


_rule(aten.mul.Tensor, aten.mul.Scalar)(functools.partial(_bilinear, torch.mul))
_rule(aten.mm.default, aten.bmm.default, aten.matmul)(functools.partial(_bilinear, torch.matmul))


@_rule(aten.div.Tensor, aten.div.Scalar)
def div(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _promoted(x, y)
    if not _is_complex(y):
        return joined(a / c, b / c)
    length = torch.hypot(c, d)
    c, d = c / length, d / length
    quotient = ((a * c + b * d) / length, (b * c - a * d) / length)
    return joined(*(torch.where(length == 0, n / length, q) for n, q in zip((a, b), quotient, strict=True)))


@_rule(aten.pow.Tensor_Scalar)
def power(z: Tensor, exponent: Any) -> Tensor:
    if exponent not in (1, 2, 3) or not z.is_complex():
        raise Refusal("complex tensors can only be squared or cubed")
    return math.prod([z] * (int(exponent) - 1), start=z.clone())


@_rule(aten.where.self)
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return joined(*(torch.where(condition, *pair) for pair in zip(*_promoted(x, y), strict=True)))


@_rule(aten.eq.Tensor, aten.eq.Scalar)
def equal(x: Any, y: Any) -> Tensor:
    (a, b), (c, d) = _promoted(x, y)
    return (a == c) & (b == d)


_rule(aten.ne.Tensor, aten.ne.Scalar)(lambda x, y: ~equal(x, y))
_rule(aten.reciprocal)(lambda z: div(1.0, z))
_rule(aten.polar)(lambda length, angle: joined(length * angle.cos(), length * angle.sin()))
_rule(aten._conj, aten._conj_physical, aten.conj_physical)(lambda z: joined(_parts(z)[0], -_parts(z)[1]))
_rule(aten.abs)(lambda z: torch.hypot(*_parts(z)))
_rule(aten.angle)(lambda z: torch.atan2(*reversed(_parts(z))))
_rule(aten.exp)(lambda z: torch.polar(_parts(z)[0].exp(), _parts(z)[1]))
_rule(aten.log)(lambda z: joined(z.abs().log(), z.angle()))
_rule(aten._assert_tensor_metadata)(lambda *_, **__: None)

_rule(aten.resolve_conj, aten.resolve_neg)(lambda z: z)

_rule(aten._fft_c2c)(lambda z, *options: from_pairs(fourier.complex_to_complex(to_pairs(z), *options)))
_rule(aten._fft_r2c)(lambda x, *options: from_pairs(fourier.real_to_complex(x, *options)))
_rule(aten._fft_c2r)(lambda z, *options: fourier.complex_to_real(to_pairs(z), *options))
