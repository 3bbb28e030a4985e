"""The options of generation, as transformers spells them."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..._base.errors import UsageError

_IMPLY_SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# Those of transformers that would change the text, each with the value at which it does nothing.
UNSUPPORTED = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "top_h": None,
    "penalty_alpha": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "return_timestamps": False,
}
# Calls that were written for transformers often give these, which change nothing here.
_WITHOUT_EFFECT = ("pad_token_id", "bos_token_id", "use_cache")


def _checked(expected: str, convert: Callable[[Any], Any], default: Any = None) -> Any:
    """`convert` raises TypeError or ValueError."""
    return field(default=default, metadata={"expected": expected, "convert": convert})


def _within(value: Any, kind: type, least: float, most: float = math.inf) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= float(value) <= most:  # type: ignore[arg-type]
        raise ValueError(value)
    return value


def _natural(value: Any) -> int:
    return int(_within(value, numbers.Integral, 0))


def _ids(value: Any) -> tuple[int, ...]:
    return tuple(map(_natural, [value] if isinstance(value, numbers.Integral) else value))


def _word(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(value)
    return value


def _count(default: int | None = None) -> Any:
    return _checked("a whole number from 0", _natural, default)


def _tokens() -> Any:
    return _checked("a token id or a list of them", _ids, ())


def _number(least: float, most: float, default: float) -> Any:
    expected = f"a number from {least:g} to {most:g}"
    return _checked(expected, lambda value: float(_within(value, numbers.Real, least, most)), default)


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = _count()
    min_new_tokens: int | None = _count()
    max_length: int | None = _count()
    min_length: int = _count(0)
    do_sample: bool = _checked("True or False", {True: True, False: False}.__getitem__, False)
    temperature: float = _number(0, 1e6, 1.0)
    top_k: int = _count(50)
    top_p: float = _number(0, 1, 1.0)
    min_p: float = _number(0, 1, 0.0)
    seed: int | None = _count()
    repetition_penalty: float = _number(1e-6, 1e6, 1.0)
    no_repeat_ngram_size: int = _count(0)
    stop_strings: tuple[str, ...] = _checked(
        "a string or a list of them, none empty",
        lambda value: tuple(map(_word, [value] if isinstance(value, str) else value)),
        (),
    )
    eos_token_id: tuple[int, ...] = _tokens()
    suppress_tokens: tuple[int, ...] = _tokens()
    begin_suppress_tokens: tuple[int, ...] = _tokens()
    bad_words_ids: tuple[tuple[int, ...], ...] = _checked(
        "a list of lists of token ids", lambda words: tuple(filter(None, map(_ids, words))), ()
    )
    forced_bos_token_id: tuple[int, ...] = _tokens()
    forced_eos_token_id: tuple[int, ...] = _tokens()
    decoder_start_token_id: tuple[int, ...] = _tokens()
    decoder_input_ids: tuple[int, ...] = _tokens()
    language: str | None = _checked("a code such as 'en'", _word)
    task: str | None = _checked("a name such as 'transcribe'", _word)

    @property
    def samples(self) -> bool:
        return self.do_sample and self.temperature > 0


OPTIONS = {each.name: each.metadata for each in fields(Settings)}
# The rest of a model's settings that `opening` reads.
TABLES = ("forced_decoder_ids", "lang_to_id", "task_to_id", "no_timestamps_token_id")


def settings_of(model: Mapping[str, Any], call: Mapping[str, Any]) -> Settings:
    """The call's options over the model's. None turns one of the model's off."""
    for name, value in call.items():
        if name in UNSUPPORTED and value not in (None, UNSUPPORTED[name]):
            raise UsageError(f"{name}={value!r} is not supported")
        if name not in (*OPTIONS, *UNSUPPORTED, *_WITHOUT_EFFECT):
            raise UsageError(f"unknown option {name!r}; the options are {', '.join(OPTIONS)}")
    implied: dict[str, Any] = {}
    if any(call.get(name) is not None for name in _IMPLY_SAMPLING):
        implied["do_sample"] = True
    if call.get("max_length") is not None:
        implied["max_new_tokens"] = None
    if "top_k" in call and call["top_k"] is None:
        call = {**call, "top_k": 0}
    values = {}
    for name, value in {**model, **implied, **call}.items():
        if name in OPTIONS and value is not None:
            try:
                values[name] = OPTIONS[name]["convert"](value)
            except (TypeError, ValueError, KeyError, OverflowError):
                raise UsageError(f"{name} must be {OPTIONS[name]['expected']}, got {value!r}") from None
    return Settings(**values)


def opening(model: Mapping[str, Any], settings: Settings) -> list[tuple[int, ...]]:
    """For each token with which a decoder begins, those that it may be. The model picks among several."""
    languages, tasks = model.get("lang_to_id", {}), model.get("task_to_id", {})
    language = _looked_up("language", settings.language, languages)
    task = _looked_up("task", settings.task, tasks)
    start = list(settings.decoder_start_token_id)
    if given := list(settings.decoder_input_ids):
        return [(token,) for token in (given if given[:1] == start else start + given)]
    forced: list[int | None] = [token for _, token in model.get("forced_decoder_ids", ())]
    if language is not None or task is not None:
        forced = [language, tasks.get("transcribe") if task is None else task]
    choices: list[tuple[int, ...]] = [() if token is None else (token,) for token in forced or [None]]
    choices[0] = choices[0] or tuple(languages.values())
    if (plain := model.get("no_timestamps_token_id")) is not None and choices[-1] != (plain,):
        choices.append((plain,))
    return [*((token,) for token in start), *filter(None, choices)]


def _looked_up(option: str, name: str | None, table: Mapping[str, int]) -> int | None:
    plain = {key.strip("<|>"): token for key, token in table.items()}
    if name is None:
        return None
    if (token := plain.get(name.lower().strip("<|>"))) is None:
        known = f"it has {', '.join(plain)}" if plain else "it has no such choice"
        raise UsageError(f"the model has no {option} {name!r}; {known}")
    return token
