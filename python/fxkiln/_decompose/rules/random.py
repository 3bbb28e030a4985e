"""Random numbers from a counter: element i of a draw is a keyed 32-bit hash of i.

The key comes from the module's random state and the draw's number, and the state advances once per
call. The values have eager's distributions, not eager's bits.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._graph.specs import RANDOM_STATE
from ..registry import Refusal, rule
from ..state import DRAWS, tracer
from .common import aten, prims, widened

Key = tuple[Tensor, Tensor]

_GOLDEN_RATIO = 0x9E3779B9


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _top_bits(x: Tensor, count: int) -> Tensor:
    return (x >> (32 - count)) & (2**count - 1)


def _mix(x: Tensor, salt: Tensor) -> Tensor:
    """Chris Wellons's lowbias32 hash, with the second half of the key added between its rounds."""
    x = (x ^ _top_bits(x, 16)) * _signed(0x7FEB352D) + salt
    x = (x ^ _top_bits(x, 17)) * _signed(0x846CA68B)
    return x ^ _top_bits(x, 16)


def _derived(first: Tensor, second: Tensor, number: int) -> Key:
    offset = _mix(first + _signed(number * _GOLDEN_RATIO), second)
    return offset, _mix(second ^ offset, first)


def key_from_seed(seed: Tensor, number: int = 0) -> Key:
    seed = seed.reshape(()).long()
    return _derived(seed.int(), (seed >> 32).int(), number)


def _next_key() -> Key:
    draws = DRAWS.get()
    if draws.state is None:
        draws.state = tracer().recorder.blank([2], torch.int32)
        tracer().recorder.placeholder(RANDOM_STATE, draws.state)
    draws.count += 1
    return _derived(draws.state[0], draws.state[1], draws.count)


def advance(state: Tensor) -> None:
    """Steps the state as a 64-bit counter."""
    state.add_(((torch.arange(2) == 0) | (state[0] == -1)).int())


def _bits(shape: Any, key: Key | None = None) -> Tensor:
    offset, salt = key or _next_key()
    counter = prims.iota(
        math.prod(shape), start=0, step=1, dtype=torch.int32, device=offset.device, requires_grad=False
    )
    return _mix(counter.view(shape) * _signed(_GOLDEN_RATIO) + offset, salt)


def uniform(shape: Any, dtype: Any = None, key: Key | None = None) -> Tensor:
    """Values in [0, 1), each exact in `dtype`, so that none rounds up to 1."""
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        raise Refusal(f"it draws real numbers into a tensor of {dtype}")
    if dtype == torch.float64:
        return uniform(shape, torch.float32).double() + uniform(shape, torch.float32).double() * 2.0**-24
    if key is None:
        dtype = DRAWS.get().dtypes.setdefault(DRAWS.get().count, dtype)
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (_top_bits(_bits(shape, key), digits).float() * 2.0**-digits).to(dtype)


def gaussian(shape: Any, dtype: Any = None, keys: tuple[Key | None, Key | None] = (None, None)) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)
    radius = (-2 * torch.log(1 - uniform(shape, wide, keys[0]))).sqrt()
    return (radius * torch.cos(2 * math.pi * uniform(shape, wide, keys[1]))).to(dtype)


def integers(low: Any, high: Any, shape: Any, keys: tuple[Key | None, Key | None] = (None, None)) -> Tensor:
    upper, lower = (_bits(shape, key).long() & 0xFFFFFFFF for key in keys)
    if high - low >= 2**63:
        # The span overflows i64. Seeds are drawn so, from all but a few of its values.
        if high - low < 2**64 - 4:
            raise Refusal("its range holds more than 2**63 integers")
        return ((upper << 32) | lower).clamp(low, high - 1)
    return (((upper >> 1) << 32) | lower) % (high - low) + low


def kept(shape: Any, dropped: float | Tensor, key: Key | None = None) -> Tensor:
    """True with probability 1 - `dropped`."""
    if isinstance(dropped, Tensor):
        return _bits(shape, key).long() >= (dropped * 2.0**32).long() - 2**31
    if dropped >= 1:
        return torch.zeros(shape, dtype=torch.bool)
    return _bits(shape, key) >= math.floor(dropped * 2**32) - 2**31


def _draw(*ops: Any, because: str = "") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        @rule(*ops, because=because)
        def without_generator(*args: Any, generator: Any = None, **options: Any) -> Any:
            if generator is not None:
                raise Refusal("it draws from a torch.Generator of its own")
            return function(*args, **{"dtype": options["dtype"]} if "dtype" in options else {})

        return function

    return register


_draw(aten.rand.default, aten.rand.generator)(uniform)
_draw(aten.randn.generator)(gaussian)
_draw(aten.rand_like)(lambda x, dtype: uniform(x.shape, dtype or x.dtype))
_draw(aten.randn_like)(lambda x, dtype: gaussian(x.shape, dtype or x.dtype))
_draw(aten.randperm)(lambda count, dtype: _bits([count]).argsort().to(dtype or torch.int64))


@_draw(aten.randint)
def randint(*args: Any, dtype: Any) -> Tensor:
    low, high, shape = (0, *args)[-3:]
    return integers(low, high, shape).to(dtype or torch.int64)


@_draw(aten.randint_like)
def randint_like(x: Tensor, *bounds: Any, dtype: Any) -> Tensor:
    if isinstance(bounds[-1], Tensor):
        raise Refusal("its upper bound is a tensor")
    return randint(*bounds, x.shape, dtype=dtype or x.dtype)


@_draw(aten.uniform, because="it needs prims.uniform, which is written with this")
def uniform_between(x: Tensor, low: float, high: float) -> Tensor:
    return (widened(uniform(x.shape, x.dtype)) * (high - low) + low).to(x.dtype)


@rule(prims.uniform)
def prims_uniform(
    shape: Any, *, low: float, high: float, dtype: Any, generator: Any = None, **_: Any
) -> Tensor:
    return aten.uniform(torch.zeros(shape, dtype=dtype), low, high, generator=generator)


@rule(prims.normal)
def prims_normal(
    shape: Any, *, mean: float, std: float, dtype: Any, generator: Any = None, **_: Any
) -> Tensor:
    return aten.normal_functional(torch.zeros(shape, dtype=dtype), mean, std, generator=generator)


@_draw(aten.normal_functional)
def normal_like(x: Tensor, mean: float, std: float) -> Tensor:
    return gaussian(x.shape, x.dtype) * std + mean


@_draw(aten.bernoulli.Tensor, aten.bernoulli.p)
def bernoulli(x: Tensor, probability: Any) -> Tensor:
    return (uniform(x.shape, torch.float32) < probability).to(x.dtype)


@_draw(aten.multinomial)
def multinomial(weights: Tensor, count: int, replacement: bool) -> Tensor:
    """The winners of a race between exponential variables."""
    valid = (weights >= 0).all() & weights.isfinite().all() & ((weights > 0).sum(-1) > 0).all()
    aten._assert_async(valid, "multinomial needs finite, non-negative probabilities that are not all zero")
    weights = widened(weights)
    if replacement:
        weights = weights.unsqueeze(-2).expand(*weights.shape[:-1], count, -1)
    speeds = weights / -torch.log(uniform(weights.shape, weights.dtype) * (1 - 2.0**-23) + 2.0**-25)
    return speeds.argmax(-1) if replacement else speeds.topk(count).indices


@rule(aten.native_dropout, because="it turns the random bits into floats to compare them")
def native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False or p == 0:
        return x, torch.ones_like(x, dtype=torch.bool)
    mask = kept(x.shape, p)
    return x * mask * (1 / (1 - p) if p < 1 else 0), mask


@rule(aten.dropout, because="outside training it copies, where eager returns its operand")
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"a dropout probability must lie between 0 and 1, not {p}")
    return aten.native_dropout(x, p, True)[0] if train and p else x


@rule(aten.dropout_, because="outside training it still writes to its operand")
def dropout_(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(dropout(x, p, train)) if train and p else x


@rule(aten.rrelu, because="it needs rrelu_with_noise, which has none")
def rrelu(x: Tensor, low: float, high: float, training: bool, generator: Any) -> Tensor:
    slope = aten.uniform(x, low, high, generator=generator) if training else (low + high) / 2
    return torch.where(x > 0, x, x * slope)


def layers_with_dropout(op: Any, x: Tensor, hidden: Any, weights: Any, *options: Any) -> Any:
    """A recurrent net, one layer at a time."""
    has_biases, layers, p, train, bidirectional, batch_first = options
    if not (train and p and layers > 1):
        return NotImplemented
    directions, count, finals = 1 + bidirectional, len(weights) // layers, []
    for layer in range(layers):
        own = slice(layer * directions, (layer + 1) * directions)
        start = hidden[own] if isinstance(hidden, Tensor) else [part[own] for part in hidden]
        x = torch.dropout(x, p, True) if layer else x
        own_weights = weights[layer * count : (layer + 1) * count]
        x, *final = op(x, start, own_weights, has_biases, 1, 0.0, train, bidirectional, batch_first)
        finals.append(final)
    return x, *map(torch.cat, zip(*finals, strict=True))
