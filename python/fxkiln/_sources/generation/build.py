"""Decides how a model can be run as a generator, and makes the graphs and the recipe for that."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from ..._base.errors import CaptureError, UsageError
from ..._base.progress import announce
from ..._graph.graph import Graph
from ..._runtime.generation.recipe import Recipe
from ..live.failures import explaining
from ..live.flat_model import quietly
from . import pretrained, rehearsal, rotary
from .forward import Forward
from .graphs import Tracer

DEFAULT_CONTEXT = 2048
_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def build(
    model: Any,
    tokenizer: Any,
    context: int | None,
    batch: int,
    padding: int,
    narrow: torch.dtype | None,
    feature_shape: tuple[int, ...] | None,
) -> tuple[dict[str, Graph], Recipe, list[str]]:
    """The entry points, the recipe, and notes for the report."""
    name = type(model).__name__
    if not callable(getattr(model, "can_generate", None)) or not model.can_generate():
        raise UsageError(f"expected a transformers model that can generate, or the name of one; got a {name}")
    if model.device.type != "cpu":
        raise UsageError(f"the model is on {model.device}\n  try: model.cpu(), and name the GPU with target=")
    settings, notes = pretrained.settings_of(model)
    language = None if tokenizer is None else pretrained.language_of(tokenizer)
    text_config = model.config.get_text_config(decoder=True)
    with _evaluating(model), rotary.held_still(model) as longest_text:
        announce("capture", "trying the model's cache")
        with explaining(name), quietly(), torch.no_grad():
            tokens = (text_config.vocab_size // 2 + 3 * torch.arange(rehearsal.TOKENS))[
                None
            ] % text_config.vocab_size
            forward = Forward(model, tokens, pretrained.example_source(model, tokens, feature_shape))
            context = _context(forward, text_config, context, notes)
            if longest_text is not None and context > longest_text:
                notes.append(
                    f"the context is {longest_text} tokens and not {context}, "
                    "since the model's rotary embedding changes beyond them"
                )
                context = longest_text
            pads, reads_chunks = _rehearsed(forward, notes)
        tracer = Tracer(forward, context, padding if pads else 0, narrow)
        graphs, shortest, longest = {"step": tracer.step()}, 2, 1
        if reads_chunks:
            graphs["read"], shortest, longest = tracer.read()
        if batch > 1:
            graphs["step_batch"] = tracer.step_batch(batch)
        if forward.source is not None:
            graphs["encode"] = tracer.encode()
    has_features = forward.source is not None and forward.source.is_floating_point()
    reader = model if forward.source is None else model.get_encoder()
    recipe = Recipe(
        context=context,
        vocabulary=forward.expected.shape[-1],
        input_vocabulary=0 if has_features else len(reader.get_input_embeddings().weight),
        batch=batch,
        shortest_chunk=shortest,
        longest_chunk=longest,
        padding=padding if pads else 0,
        widest_window=tracer.widest_window,
        source_length=forward.source_shape[0] if has_features and forward.source_shape else None,
        settings=settings,
        language=language,
    )
    return graphs, recipe, notes


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, was_training in modes.items():
            layer.training = was_training


def _context(forward: Forward, config: Any, asked: int | None, notes: list[str]) -> int:
    limits = [limit for name in _POSITION_LIMITS if (limit := getattr(config, name, None)) and limit > 0]
    if asked is None:
        return min([DEFAULT_CONTEXT, *limits])
    if not limits or asked <= min(limits):
        return asked
    if rehearsal.reaches(forward, asked):
        notes.append(f"the model was made for {min(limits)} tokens, and may write badly beyond them")
        return asked
    notes.append(
        f"the context is {min(limits)} tokens and not {asked}, since the model has no more positions"
    )
    return int(min(limits))


def _rehearsed(forward: Forward, notes: list[str]) -> tuple[bool, bool]:
    """Whether the model allows padding, and whether it can read several tokens after others."""
    singly = [1] * rehearsal.TOKENS
    pads = rehearsal.is_right(forward, singly, pads=True)
    if not pads:
        if not rehearsal.is_right(forward, singly, pads=False):
            raise CaptureError(
                f"{type(forward.model).__name__} gives other scores token by token, on a cache that it did "
                "not make, than for a whole text: it keeps state elsewhere, or attends to later tokens"
            )
        notes.append(
            "the model does not allow padding, so only texts of equal length share a step, "
            "and on CUDA a step is not one graph launch"
        )
    if forward.source is not None:
        return pads, False  # A decoder begins with only a few tokens.
    reads_chunks = rehearsal.is_right(forward, [2, rehearsal.TOKENS - 2], pads)
    if not reads_chunks:
        notes.append("the model cannot continue its cache by several tokens, so prompts are read one by one")
    return pads, reads_chunks
