"""Calls a model as `generate` does, but on a cache that several texts share."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..._base.errors import CaptureError
from ..._runtime.generation.recipe import SLOTS, SOURCE_SLOTS, Place
from .cache import SharedCache, Window, own_cache, parts_of, sliding_windows, write


def _right_aligned(lengths: Tensor, span: int) -> Tensor:
    return (torch.arange(span) >= span - lengths[:, None]).long()


class Forward:
    """Learns the form of the cache, and the scores that are right, from the model's own call on `tokens`."""

    def __init__(self, model: Any, tokens: Tensor, source: Tensor | None) -> None:
        self.model, self.tokens, self.source = model, tokens, source
        self._prefix = "" if source is None else "decoder_"
        self._parameters = inspect.signature(model.forward).parameters
        if "cache" not in self._parameters:
            raise CaptureError(f"{type(model).__name__} does not take one of transformers' caches")
        cache = own_cache(model.config)
        encoded = {} if source is None else {"encoder_outputs": self._encoded(source)}
        self.expected = self._call(tokens, cache, **encoded).logits[:, -1]
        self.source_shape = encoded["encoder_outputs"][0].shape[1:] if encoded else None
        self.parts, self.sliding_windows = list(parts_of(cache)), sliding_windows(cache)
        if not self.parts:
            raise CaptureError(f"{type(model).__name__} keeps nothing in the cache that it is given")

    def _encoded(self, source: Tensor) -> Any:
        return self.model.get_encoder()(**{self.model.main_input_name: source}, return_dict=True)

    def _call(self, tokens: Tensor, cache: Any, **more: Any) -> Any:
        given = {f"{self._prefix}input_ids": tokens, "logits_to_keep": 1, "use_cache": True, **more}
        return self.model(cache=cache, **{name: v for name, v in given.items() if name in self._parameters})

    def encode(self, source: Tensor, places: Tensor, pools: Sequence[Tensor]) -> None:
        """The decoder runs only to fill its cache from the source. The compiler drops its other work."""
        cache = own_cache(self.model.config)
        self._call(torch.zeros(1, 1, dtype=torch.int64), cache, encoder_outputs=self._encoded(source))
        parts = [part for part in self.parts if part.size_name == SOURCE_SLOTS]
        for part, pool in zip(parts, pools, strict=True):
            held = getattr(cache.cross_attention_cache.layers[part.layer], part.field)
            write(pool, places[:, int(Place.SOURCE_WINDOW), None] + torch.arange(held.shape[2]), held)

    def scores(
        self,
        tokens: Tensor,
        places: Tensor,
        past: int,
        source_span: int,
        caches: Sequence[Tensor],
        slides: bool = False,
    ) -> Tensor:
        """Of the token that follows each row of `tokens`."""
        place = {name: places[:, int(name)] for name in Place}
        count, lengths = tokens.shape[1], place[Place.LENGTH]
        shared = SharedCache(self.model.config, dict(zip(self.parts, caches, strict=True)), place[Place.ROW])
        windows = {
            SLOTS: Window(place[Place.WINDOW], past, past + count, slides),
            SOURCE_SLOTS: Window(place[Place.SOURCE_WINDOW], source_span, source_span),
        }
        shared.attach_pools(windows, self.model.dtype)
        shared.load_states(lengths, past)
        more: dict[str, Any] = {f"{self._prefix}position_ids": lengths[:, None] + torch.arange(count)}
        if any(part.size_name == SLOTS for part in self.parts):
            more[f"{self._prefix}attention_mask"] = _right_aligned(lengths + count, past + count)
        if self.source is not None and self.source_shape is not None:
            # The decoder asks only for their shape, since its cache holds what it made of them.
            states = torch.zeros(tokens.shape[0], source_span, self.source_shape[1], dtype=self.model.dtype)
            more["encoder_outputs"] = BaseModelOutput(states)
            if not self.source.is_floating_point():
                more["attention_mask"] = _right_aligned(place[Place.SOURCE_LENGTH], source_span)
        logits: Tensor = self._call(tokens, shared.cache, **more).logits[:, -1]
        shared.store_states()
        return logits
