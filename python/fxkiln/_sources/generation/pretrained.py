"""A model from the hub or a folder, and what a generator keeps of its tokenizer and settings."""

import math
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..._base.errors import ReadError, UsageError
from ..._base.progress import announce
from ..._runtime.generation import settings
from ..._runtime.generation.recipe import Language

_DECODERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_ENCODER_DECODERS = ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq", "AutoModelForImageTextToText")


def load(name: str) -> tuple[Any, Any]:
    """The model in f32, and its tokenizer if it has one. Code that a repository holds is never run."""
    announce("read", name)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for auto in _ENCODER_DECODERS if config.is_encoder_decoder else _DECODERS:
            if type(config) in getattr(transformers, auto)._model_mapping:
                break
        else:
            raise ReadError(f"a {config.model_type} model does not generate text", source=name)
        model, found = getattr(transformers, auto).from_pretrained(
            name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
        if missing := sorted(found["missing_keys"]):
            raise ReadError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}", source=name)
        # Without these files, transformers would make up an empty tokenizer.
        files = (
            transformers.utils.cached_file(name, each, _raise_exceptions_for_missing_entries=False)
            for each in ("tokenizer_config.json", "tokenizer.json")
        )
        if not any(files):
            return model, None
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise ReadError(str(error).strip(), source=name) from error


def language_of(tokenizer: Any) -> Language:
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError(
            f"a {type(tokenizer).__name__} is not one of transformers' tokenizers that `tokenizers` can run\n"
            "  try: give the model object and no tokenizer, and generate from token ids"
        )
    template = tokenizer.chat_template
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    return Language(
        tokenizer.backend_tokenizer.to_str(),
        template.get("default") if isinstance(template, dict) else template,
        special,
    )


def settings_of(model: Any) -> tuple[dict[str, Any], list[str]]:
    """The model's generation settings, and notes on those that a generator does not apply."""
    given = {name: value for name, value in model.generation_config.to_dict().items() if value is not None}
    if model.config.is_encoder_decoder and "bos_token_id" in given:
        given.setdefault("decoder_start_token_id", given["bos_token_id"])
    kept = {name: given[name] for name in (*settings.OPTIONS, *settings.TABLES) if name in given}
    settings.settings_of(kept, {})
    if model.config.is_encoder_decoder and "decoder_start_token_id" not in kept:
        raise UsageError("the model's generation settings have no decoder_start_token_id")
    notes = [
        f"the model's setting {name}={given[name]!r} is not supported, and is not applied"
        for name, neutral in settings.UNSUPPORTED.items()
        if given.get(name, neutral) != neutral
    ]
    return kept, notes


def feature_shape(model: Any) -> tuple[int, ...]:
    """Of one input to an encoder that takes no tokens, from its convolutions and its count of positions."""
    encoder = model.get_encoder()
    config = getattr(encoder, "config", model.config)
    if model.main_input_name == "pixel_values" and (size := getattr(config, "image_size", None)):
        return (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    stem = [layer for layer in encoder.children() if isinstance(layer, nn.Conv1d)]
    if stem and (positions := getattr(config, "max_source_positions", None)):
        return stem[0].in_channels, positions * math.prod(layer.stride[0] for layer in stem)
    raise UsageError(
        f"the shape of the model's {model.main_input_name} cannot be told from its configuration\n"
        "  try: compile_generator(..., feature_shape=...), with the shape of one input"
    )


def example_source(model: Any, tokens: Tensor, shape: tuple[int, ...] | None) -> Tensor | None:
    if model.main_input_name == "input_ids" and shape is not None:
        raise UsageError("feature_shape does not apply to a model that takes tokens")
    if not model.config.is_encoder_decoder:
        return None
    if model.main_input_name == "input_ids":
        return tokens.flip(1)[:, 1:]
    random = torch.Generator().manual_seed(0)
    return torch.randn(1, *(shape or feature_shape(model)), generator=random).to(model.dtype)
