"""Traces a generator's entry points, whose arguments `_runtime/generation/recipe.py` describes."""

import contextlib
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ..._base import sizes
from ..._base.errors import CaptureError, UnsupportedOpError
from ..._base.progress import announce
from ..._graph.graph import Graph
from ..._runtime.generation.recipe import LEAST_PADDING, ROWS, SLOTS, SOURCE_SLOTS, Dial, Place
from ..live.capture import capture
from .choice import choose
from .forward import Forward

_LONGEST_CHUNK = 256
# For a model that loops in Python over its tokens, or over blocks of them, as every scan does.
_FIXED_CHUNK = 32
# Kernels are planned for these sizes.
_USUAL_CHUNK, _USUAL_PAST, _USUAL_SOURCE = 128, 1535, 64


class Tracer:
    def __init__(self, forward: Forward, context: int, padding: int, narrow: torch.dtype | None) -> None:
        self._forward, self._context, self._narrow = forward, context, narrow
        self._least_past = LEAST_PADDING if padding else 0
        self._slides = padding > 0 and any(window < context for window in forward.sliding_windows)
        # Otherwise padding stops at the context, since a model may have tables of just that size.
        self.widest_window = context + (padding + LEAST_PADDING if self._slides else 0)
        source = forward.source
        self._has_source_ids = source is not None and not source.is_floating_point()
        self._source_span = 1 if forward.source_shape is None else forward.source_shape[0]
        if self._has_source_ids:
            self._source_span = min(_USUAL_SOURCE, context) - 1
        self._least_source = LEAST_PADDING if padding else 1

    def step(self) -> Graph:
        announce("capture", "a step")
        return self._for_every_length(self._extend(1, 1, {}), [1])

    def step_batch(self, most: int) -> Graph:
        announce("capture", "a step of a batch")
        graph = self._extend(most, 1, {0: Dim("batch", min=2, max=most)} if most > 2 else {})
        return self._for_every_length(graph, [1])

    def read(self) -> tuple[Graph, int, int]:
        """With the fewest and the most tokens that it takes."""
        announce("capture", "reading a prompt")
        longest = min(_LONGEST_CHUNK, self._context - LEAST_PADDING)
        if not any(part.field == "recurrent_states" for part in self._forward.parts):
            with contextlib.suppress(CaptureError, UnsupportedOpError):
                example = min(_USUAL_CHUNK, self._context // 2 - 1)
                graph = self._extend(1, example, {1: Dim("count", min=2, max=longest)})
                return self._for_every_length(graph, range(2, longest + 1)), 2, longest
        count = min(_FIXED_CHUNK, self._context // 2)
        return self._for_every_length(self._extend(1, count, {}), [count]), count, count

    def encode(self) -> Graph:
        announce("capture", "the encoder")
        forward, source = self._forward, self._forward.source
        assert source is not None

        def encode(_: Any, source: Tensor, places: Tensor, *pools: Tensor) -> None:
            forward.encode(source, places, pools)

        shape = {1: Dim("source_length", min=1, max=self._context)} if self._has_source_ids else None
        example = source.new_zeros(1, self._source_span) if self._has_source_ids else source
        caches, shapes = self._caches(SOURCE_SLOTS)
        arguments = (example, torch.zeros(1, len(Place), dtype=torch.int64), *caches)
        return self._captured(encode, arguments, (shape, None, *shapes))

    def _extend(self, batch: int, count: int, dynamic: dict[int, Any]) -> Graph:
        forward, slides, vocabulary = self._forward, self._slides, self._forward.expected.shape[-1]
        fixed_source = None if self._has_source_ids else self._source_span

        def extend(
            _: Any,
            tokens: Tensor,
            places: Tensor,
            past: int,
            source_span: int,
            marks: Tensor,
            dials: Tensor,
            candidates: int,
            chosen: Tensor,
            *caches: Tensor,
        ) -> None:
            scores = forward.scores(tokens, places, past, fixed_source or source_span, caches, slides)
            chosen.copy_(choose(scores, marks, dials, candidates))

        rows = {0: dynamic[0]} if 0 in dynamic else None
        past = min(_USUAL_PAST if count == 1 else _LONGEST_CHUNK - 1, self._context - count - 1)
        least_source = self._least_source if self._has_source_ids else 1
        controls = [
            (torch.zeros(batch, count, dtype=torch.int64), dynamic or None),
            (torch.zeros(batch, len(Place), dtype=torch.int64), rows),
            (past, Dim("past", min=self._least_past, max=self.widest_window - 1)),
            (max(self._source_span, 2), Dim("source_span", min=least_source)),
            (torch.zeros(batch, vocabulary, dtype=torch.uint8), rows),
            (torch.ones(batch, len(Dial)), rows),
            (vocabulary - 1, Dim("candidates", min=2, max=vocabulary)),
            (torch.zeros(batch, dtype=torch.int64), rows),
        ]
        caches, shapes = self._caches(SLOTS, SOURCE_SLOTS, ROWS)
        arguments, control_shapes = zip(*controls, strict=True)
        return self._captured(extend, (*arguments, *caches), (*control_shapes, *shapes))

    def _caches(self, *kinds: str) -> tuple[list[Tensor], list[dict[int, Any]]]:
        """Tracing reads no values, so they hold none."""
        examples = {SLOTS: 2 * _USUAL_PAST + 9, SOURCE_SLOTS: self._source_span + 11, ROWS: 13}
        dims = {name: Dim(name, min=2) for name in kinds}
        parts = [part for part in self._forward.parts if part.size_name in kinds]
        tensors = [torch.empty(p.resized(examples[p.size_name]), dtype=p.stored(self._narrow)) for p in parts]
        return tensors, [{part.axis: dims[part.size_name]} for part in parts]

    def _captured(self, function: Any, arguments: tuple[Any, ...], shapes: tuple[Any, ...]) -> Graph:
        # As one of the model's methods, it gives the weights the names that they have in a checkpoint.
        function.__qualname__ = type(self._forward.model).__name__
        return capture(types.MethodType(function, self._forward.model), arguments, dynamic_shapes=shapes)

    def _for_every_length(self, graph: Graph, counts: Sequence[int]) -> Graph:
        """A trace may hold only for some lengths, such as those within one block of a scan."""
        examples = {symbol.name: symbol.example or 2 for symbol in graph.signature.symbols}
        pasts = (self._least_past, self._least_past + 1, self._context // 3, self.widest_window)
        for constraint, count, past in itertools.product(graph.signature.constraints, counts, pasts):
            past = min(past, self.widest_window - count)
            values = examples | {"count": count, "past": past, SLOTS: 2 * self.widest_window}
            if not sizes.evaluate(constraint, values):
                raise CaptureError(
                    f"{graph.source} computes something else for {count} tokens after {past} others than "
                    f"for its example: the trace holds only where {constraint}"
                )
        return graph
