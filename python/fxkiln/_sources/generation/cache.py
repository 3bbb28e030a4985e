"""A transformers cache whose contents lie in tensors that the caller owns, and that several texts share."""

import functools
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
    # Whether a layer with a sliding window reads only that. It needs padding in every window.
    slides: bool = False

    @functools.cached_property
    def new_slots(self) -> Tensor:
        return self.starts[:, None] + torch.arange(self.past, self.span)


def own_cache(config: Any) -> Any:
    if config.is_encoder_decoder:
        return cache_utils.EncoderDecoderCache(*(cache_utils.DynamicCache(config=config) for _ in range(2)))
    return cache_utils.DynamicCache(config=config)


def _halves(cache: Any) -> dict[str, Any]:
    if isinstance(cache, cache_utils.EncoderDecoderCache):
        return {SLOTS: cache.self_attention_cache, SOURCE_SLOTS: cache.cross_attention_cache}
    return {SLOTS: cache}


def sliding_windows(cache: Any) -> list[int]:
    return [
        layer.sliding_window for layer in _halves(cache)[SLOTS].layers if getattr(layer, "is_sliding", False)
    ]


def parts_of(filled: Any) -> Iterator[Part]:
    """What a model has put in its own cache, for one text."""
    for slots, cache in _halves(filled).items():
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


def write(pool: Tensor, slots: Tensor, new: Tensor) -> None:
    pool[:, slots] = new.transpose(0, 1).to(pool.dtype)


def _read(pool: Tensor, starts: Tensor, span: int, dtype: torch.dtype) -> Tensor:
    """One lookup for each text, so that the compiler sees that a window's slots are consecutive."""
    heads, slots, depth = pool.shape
    windows = pool.as_strided((slots - span + 1, heads, span, depth), (depth, slots * depth, depth, 1))
    return windows.index_select(0, starts).to(dtype)


class _Pooled(cache_utils.DynamicLayer):
    """To the model, this is its own layer after a batch that was padded on the left."""

    def __init__(self, own: Any, pools: Sequence[Tensor], window: Window) -> None:
        cache_utils.DynamicLayer.__init__(self)
        self._pools, self._window, self._length, self._skipped = pools, window, window.past, 0
        self.is_initialized, self.is_sliding = True, own.is_sliding
        if own.is_sliding:
            self.sliding_window = own.sliding_window
            if window.slides:
                # At least a slot of padding: transformers asks whether any is skipped, which would
                # tie the trace to texts on one side of the window's size.
                self._skipped = torch.sym_max(window.past - own.sliding_window + 1, 1)

    def show(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        starts, span = self._window.starts + self._skipped, self._window.span - self._skipped
        self.keys, self.values = (_read(pool, starts, span, dtype) for pool in self._pools)
        return self.keys, self.values

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        for pool, new in zip(self._pools, (key_states, value_states), strict=True):
            write(pool, self._window.new_slots, new)
        self._length = self._window.span
        return self.show(key_states.dtype)

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._window.past + query_length - self._skipped, self._skipped


class _PooledWithStates(_Pooled, cache_utils.LinearAttentionLayer):
    def __init__(self, own: Any, pools: Sequence[Tensor], window: Window) -> None:
        cache_utils.LinearAttentionLayer.__init__(self, number_of_states=own.number_of_states)
        _Pooled.__init__(self, own, pools, window)


class SharedCache:
    """`cache` is for one call of the model, after which `store_states` puts back what it has changed."""

    def __init__(self, config: Any, tensors: dict[Part, Tensor], rows: Tensor) -> None:
        self.cache = own_cache(config)
        self._tensors, self._rows = tensors, rows
        self._states = {part: tensor for part, tensor in tensors.items() if part.size_name == ROWS}
        self._layers = _halves(self.cache)[SLOTS].layers

    def attach_pools(self, windows: dict[str, Window], dtype: torch.dtype) -> None:
        for slots, cache in _halves(self.cache).items():
            for index, own in enumerate(cache.layers):
                if pools := [t for p, t in self._tensors.items() if (p.layer, p.size_name) == (index, slots)]:
                    kind = _PooledWithStates if isinstance(own, cache_utils.LinearAttentionLayer) else _Pooled
                    cache.layers[index] = kind(own, pools, windows[slots])
                    if slots == SOURCE_SLOTS:
                        cache.layers[index].show(dtype)
                        self.cache.is_updated[index] = True

    def load_states(self, lengths: Tensor, past: int) -> None:
        """A text with no past starts from zeros, whatever its row held."""
        for part, tensor in self._states.items():
            layer, number = self._layers[part.layer], part.number
            is_begun = (lengths > 0).view(-1, *[1] * (tensor.dim() - 1))
            getattr(layer, part.field)[number] = torch.where(is_begun, tensor.index_select(0, self._rows), 0)
            getattr(layer, _STATES[part.field])[number] = layer.has_previous_state[number] = True
            layer.cumulative_length_linear = torch.full((), past)
            if part.field == "conv_states":
                layer.conv_kernel_size[number] = tensor.shape[-1]

    def store_states(self) -> None:
        for part, tensor in self._states.items():
            tensor[self._rows] = getattr(self._layers[part.layer], part.field)[part.number].to(tensor.dtype)
