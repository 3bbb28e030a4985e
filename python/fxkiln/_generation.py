"""`compile_generator`."""

import dataclasses
import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from . import _stages
from ._base.errors import UsageError
from ._graph.exclusive import tracing_alone
from ._runtime.generation.generator import Generator
from ._runtime.generation.recipe import ATTACHMENT, Recipe

_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 8, 1 << 22
DEFAULT_BATCH, _LARGEST_BATCH = 8, 256
# On CUDA each size of window is a graph of its own. Elsewhere, a size only has to be checked once.
_PADDING = {"cuda": 128, "vulkan": 32, "cpu": 16}


def compile_generator(
    model: Any,
    *,
    tokenizer: Any = None,
    context: int | None = None,
    batch: int = DEFAULT_BATCH,
    feature_shape: Sequence[int] | None = None,
    target: str = "cpu",
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Generator:
    """Compiles a transformers model, or one named by its place on the hub or by a folder, and loads it.

    `context` is the most tokens in a text; by default, 2048 or the model's limit.
    `batch` is the most texts that share a step. With 1, compiling is quicker.
    `feature_shape` is the shape of one input to an encoder of sound or images, if the model does not say.
    The other options, such as `precision`, are those of `compile`.
    """
    target, device = _stages.place(target, device, ())
    options |= _stages.tuned_for(options, device, threads)
    compiled, recipe = compiled_generator(model, tokenizer, context, batch, feature_shape, target, **options)
    return Generator(compiled.load(device=device, threads=threads), recipe)


def compiled_generator(
    model: Any,
    tokenizer: Any,
    context: int | None,
    batch: int,
    feature_shape: Sequence[int] | None,
    target: str,
    *,
    cache: bool = True,
    keep_f32: str | Sequence[str] = (),
    iree_flags: Sequence[str] = (),
    **options: Any,
) -> tuple[_stages.Compiled, Recipe]:
    """This needs no device."""
    kind = _stages.resolve_target(target).kind
    _stages.resolve_options(
        {name: value for name, value in options.items() if name not in ("device", "threads")}
    )
    if context is not None:
        _check_range("context", context, _SHORTEST_CONTEXT, _LONGEST_CONTEXT)
    _check_range("batch", batch, 1, _LARGEST_BATCH)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("compiling a generator needs transformers\n  try: install fxkiln's extra `hf`")
    with tracing_alone():
        import torch

        from ._sources.generation import pretrained
        from ._sources.generation.build import build

        if isinstance(model, str | os.PathLike):
            model, own_tokenizer = pretrained.load(os.fspath(model).removeprefix("hf:"))
            tokenizer = own_tokenizer if tokenizer is None else tokenizer
        precision = options.get("precision")
        narrow = None if precision is None else torch.bfloat16 if precision == "bf16" else torch.float16
        shape = None if feature_shape is None else tuple(feature_shape)
        graphs, recipe, notes = build(model, tokenizer, context, batch, _PADDING[kind], narrow, shape)
    # A generator drops its cache after a failed call, and its steps are many short kernels.
    options = {"atomic_updates": False, "chain_kernels": True, **options}
    lowered = _stages.lower(graphs, target, cache=cache, keep_f32=keep_f32, **options)
    lowered.report.notes.extend(notes)
    lowered._manifest = dataclasses.replace(lowered._manifest, attachments={ATTACHMENT: recipe.encode()})
    return lowered.compile(iree_flags=iree_flags), recipe


def _check_range(name: str, value: Any, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise UsageError(f"{name} must be a whole number from {least} to {most}, got {value!r}")
