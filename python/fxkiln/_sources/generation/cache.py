"""A transformers cache whose contents lie in tensors that the caller owns, and that several texts share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from ..._base.errors import CaptureError
from ..._runtime.generation.recipe import ROWS, SLOTS, SOURCE_SLOTS

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_STATES = {"conv_states": "is_conv_states_initialized", "recurrent_states": "is_recurrent_states_initialized"}


@dataclass(frozen=True)
class Part:
    """One tensor of a cache. `shape` has the name of its dynamic size in that size's place."""

    layer: int
    field: str
    number: int  # Among the layer's states.
    shape: tuple[int | str, ...]
    dtype: torch.dtype

    @property
    def axis(self) -> int:
        return next(axis for axis, size in enumerate(self.shape) if isinstance(size, str))

    @property
    def size_name(self) -> str:
        return str(self.shape[self.axis])

    def resized(self, size: int) -> list[int]:
        return [size if isinstance(each, str) else each for each in self.shape]

    def stored(self, narrow: torch.dtype | None) -> torch.dtype:
        """States stay as they are: they are small, and their rounding would add up from step to step."""
        return narrow if narrow and self.dtype == torch.float32 and self.size_name != ROWS else self.dtype


@dataclass(frozen=True)
class Window:
    """For each text, `span` slots from its start on. The first `past` of them are filled or are padding."""

    starts: Tensor
    past: int
    span: int


def own_cache(config: Any) -> Any:
    if config.is_encoder_decoder:
        return cache_utils.EncoderDecoderCache(*(cache_utils.DynamicCache(config=config) for _ in range(2)))
    return cache_utils.DynamicCache(config=config)


def _halves(cache: Any) -> list[tuple[str, Any]]:
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return [(SLOTS, cache.self_attention_cache), (SOURCE_SLOTS, cache.cross_attention_cache)]
    return [(SLOTS, cache)]


def parts_of(filled: Any) -> Iterator[Part]:
    """What a model has put in its own cache, for one text."""
    for slots, cache in _halves(filled):
        for index, layer in enumerate(cache.layers):
            if type(layer) not in _KNOWN_LAYERS:
                raise CaptureError(f"the model's cache has a {type(layer).__name__}, which is not supported")
            for name in ("keys", "values"):
                if (held := getattr(layer, name, None)) is None:
                    continue
                if held.dim() != 4 or len(held) != 1:
                    raise CaptureError(f"the model caches {name} that are not [batch, head, position, depth]")
                yield Part(index, name, 0, (held.shape[1], slots, held.shape[3]), held.dtype)
            for name in _STATES:
                for number, held in getattr(layer, name, {}).items():
                    if held is not None:
                        yield Part(index, name, number, (ROWS, *held.shape[1:]), held.dtype)


def write(pool: Tensor, starts: Tensor, new: Tensor) -> None:
    slots = starts[:, None] + torch.arange(new.shape[2])
    pool[:, slots] = new.transpose(0, 1).to(pool.dtype)


def _read(pool: Tensor, starts: Tensor, span: int, dtype: torch.dtype) -> Tensor:
    """One lookup for each text, so that the compiler sees that a window's slots are consecutive."""
    heads, slots, depth = pool.shape
    windows = pool.as_strided((slots - span + 1, heads, span, depth), (depth, slots * depth, depth, 1))
    return windows.index_select(0, starts).to(dtype)


class _Pooled(cache_utils.DynamicLayer):
    """To the model, this is its own layer after a batch that was padded on the left."""

    def __init__(self, pools: Sequence[Tensor], window: Window, sliding_window: int | None) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self._pools, self._window, self._length = pools, window, window.past
        self.is_initialized, self.is_sliding, self.sliding_window = True, bool(sliding_window), sliding_window
        self._skipped = 0
        if sliding_window:
            self._skipped = torch.sym_max(window.past - sliding_window + 1, 0)

    def show(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        starts, span = self._window.starts + self._skipped, self._window.span - self._skipped
        self.keys, self.values = (_read(pool, starts, span, dtype) for pool in self._pools)
        return self.keys, self.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for pool, new in zip(self._pools, (key_states, value_states), strict=True):
            write(pool, self._window.starts + self._window.past, new)
        self._length = self._window.span
        return self.show(key_states.dtype)

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._window.past + query_length - self._skipped, self._skipped


class _PooledWithStates(_Pooled, cache_utils.LinearAttentionLayer):
    def __init__(self, states: int, *arguments: Any) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=states)
        _Pooled.__init__(self, *arguments)


class SharedCache:
    """`cache` is for one call of the model, after which `store_states` puts back what it has changed."""

    def __init__(self, config: Any, tensors: dict[Part, Tensor], rows: Tensor, lengths: Tensor) -> None:
        self.cache = own_cache(config)
        self._tensors, self._rows = tensors, rows
        self._layers = _halves(self.cache)[0][1].layers
        self._lengths = lengths

    def attach(self, windows: dict[str, Window], context: int, dtype: torch.dtype) -> None:
        for slots, cache in _halves(self.cache):
            for index, layer in enumerate(cache.layers):
                pools = [t for p, t in self._tensors.items() if (p.layer, p.size_name) == (index, slots)]
                if not pools:
                    continue
                sliding = getattr(layer, "sliding_window", None) if slots == SLOTS else None
                if isinstance(layer, cache_utils.LinearAttentionLayer):
                    cache.layers[index] = _PooledWithStates(
                        layer.number_of_states, pools, windows[slots], sliding
                    )
                else:
                    cache.layers[index] = _Pooled(pools, windows[slots], sliding)
                if sliding and sliding >= context:
                    cache.layers[index]._skipped = 0
                if slots == SOURCE_SLOTS:
                    cache.layers[index].show(dtype)
                    self.cache.is_updated[index] = True
        for part, tensor in self._states():
            layer, is_begun = (
                self._layers[part.layer],
                (self._lengths > 0).view(-1, *[1] * (tensor.dim() - 1)),
            )
            getattr(layer, part.field)[part.number] = torch.where(
                is_begun, tensor.index_select(0, self._rows), 0
            )
            getattr(layer, _STATES[part.field])[part.number] = layer.has_previous_state[part.number] = True
            layer.cumulative_length_linear = torch.full((), windows[SLOTS].past)
            if part.field == "conv_states":
                layer.conv_kernel_size[part.number] = tensor.shape[-1]

    def store_states(self) -> None:
        for part, tensor in self._states():
            tensor[self._rows] = getattr(self._layers[part.layer], part.field)[part.number].to(tensor.dtype)

    def _states(self) -> list[tuple[Part, Tensor]]:
        return [(part, tensor) for part, tensor in self._tensors.items() if part.size_name == ROWS]
