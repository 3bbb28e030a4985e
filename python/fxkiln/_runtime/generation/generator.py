"""A compiled language model, and `load_generator`."""

import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Generator as Steps
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..._base.errors import CallError, ContextError, LoadError, UsageError
from ..._base.files import PathLike
from ..._base.report import Report
from ..module import Module, load
from ..weights import Weights
from .caches import Caches, Seat
from .language import Speller, Translator
from .prompts import Prompt, PromptReader
from .recipe import ATTACHMENT, Recipe
from .settings import Settings, opening, settings_of
from .text import Text


class Generator:
    """Continues prompts. Threads may share it, and each call that is under way has a cache of its own."""

    def __init__(self, module: Module, recipe: Recipe) -> None:
        self._module, self._recipe = module, recipe
        self._has_encoder = "encode" in module.entry_points
        self._features = None
        if recipe.source_length is not None and (source := module["encode"].signature.inputs[0].type):
            self._features = dataclasses.replace(source, shape=source.shape[1:])
        # The cache of the last single text, which a later turn will most likely begin with.
        self._idle: deque[Caches] = deque(maxlen=1)

    @property
    def context(self) -> int:
        """The most tokens in a text, its prompt included."""
        return self._recipe.context

    @property
    def chat_template(self) -> str | None:
        return self._recipe.language.chat_template if self._recipe.language else None

    @property
    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`, or None."""
        return self._translator and self._translator.tokenizer

    @property
    def report(self) -> Report:
        return self._module.report

    @property
    def device(self) -> str:
        return self._module.device

    @functools.cached_property
    def _translator(self) -> Translator | None:
        return Translator(self._recipe.language) if self._recipe.language else None

    def generate(self, prompt: Any, **options: Any) -> Any:
        """What the model writes after `prompt`: text for a string or a list of messages, and ids for ids.

        A list of prompts is a batch, and gives a list. `options` are spelt as in transformers.
        """
        prompts, texts, is_batch = self._begin(prompt, options)
        for first in range(0, len(texts), self._recipe.batch):
            deque(self._write(texts[first : first + self._recipe.batch]), maxlen=0)
        results = [_result(*each) for each in zip(prompts, texts, strict=True)]
        return self._unless_cut_short(results if is_batch else results[0], texts)

    def stream(self, prompt: Any, **options: Any) -> Iterator[Any]:
        """As `generate` for one prompt, but yields each piece of text, or each id, as it is written."""
        prompts, texts, is_batch = self._begin(prompt, options)
        if is_batch and len(texts) != 1:
            raise CallError("stream takes one prompt\n  try: generate, for a batch")
        return self._pieces(prompts[0], texts[0])

    def encode(self, prompt: str | Sequence[Mapping[str, Any]], **chat_template_kwargs: Any) -> list[int]:
        """The token ids of a string, or of a list of messages in the chat template."""
        prompts, is_batch = PromptReader(lambda: self._translator, None, chat_template_kwargs).read(prompt)
        if is_batch:
            raise CallError("encode takes one prompt")
        return list(prompts[0].values.tolist())

    def reset(self) -> None:
        """Frees the cache of the last text. The next prompt is then read from its start."""
        self._idle.clear()

    def save(self, path: PathLike) -> None:
        """Writes the module with its tokenizer and settings, and the weights beside it."""
        self._module.save(path)

    def __repr__(self) -> str:
        return f"<fxkiln.Generator for {self.context} tokens on {self.device}>"

    def _pieces(self, prompt: Prompt, text: Text) -> Iterator[Any]:
        def so_far() -> Any:
            return text.speller.text if prompt.wants_text and text.speller else text.written

        given = 0
        with contextlib.closing(self._write([text])) as steps:
            for _ in steps:
                if new := so_far()[given:]:
                    given += len(new)
                    yield from [new] if prompt.wants_text else new
        if rest := (result := _result(prompt, text))[given:]:
            yield rest
        self._unless_cut_short(result, [text])

    def _unless_cut_short(self, written: Any, texts: Sequence[Text]) -> Any:
        if not all(text.is_finished for text in texts):
            raise ContextError(
                f"the text has filled the context of {self.context} tokens; the error's `written` holds it\n"
                "  try: a smaller max_new_tokens, or compile with a larger context",
                written,
            )
        return written

    def _begin(self, given: Any, options: dict[str, Any]) -> tuple[list[Prompt], list[Text], bool]:
        variables = options.pop("chat_template_kwargs", None) or {}
        if not isinstance(variables, Mapping):
            raise UsageError(f"chat_template_kwargs must be a mapping, got {type(variables).__name__}")
        settings = settings_of(self._recipe.settings, options)
        if not self._has_encoder and (settings.decoder_input_ids or settings.language or settings.task):
            raise UsageError("decoder_input_ids, language and task are for models with an encoder")
        prompts, is_batch = PromptReader(lambda: self._translator, self._features, variables).read(given)
        return prompts, [self._text(prompt, settings) for prompt in prompts], is_batch

    def _text(self, prompt: Prompt, settings: Settings) -> Text:
        speller = None
        if prompt.wants_text or settings.stop_strings:
            if self._translator is None:
                raise UsageError("stop_strings need a tokenizer, and this generator has none")
            speller = Speller(self._translator, settings.stop_strings)
        if self._features is None:
            if len(prompt.values) > self.context:
                raise ContextError(
                    f"a prompt of {len(prompt.values)} tokens does not fit the context of {self.context}\n"
                    "  try: a shorter one, or compile with a larger context",
                    "" if prompt.wants_text else [],
                )
            if (largest := prompt.values.max()) >= self._recipe.input_vocabulary:
                raise CallError(f"token {largest} is outside a vocabulary of {self._recipe.input_vocabulary}")
        if self._has_encoder:
            choices = opening(self._recipe.settings, settings)
            return Text([], choices, prompt.values, settings, self._recipe, speller)
        return Text(prompt.values.tolist(), [], None, settings, self._recipe, speller)

    def _write(self, texts: Sequence[Text]) -> Steps[None, None, None]:
        """Yields after each token, until every text is finished or has filled the context."""
        if not (texts := [text for text in texts if self._can_go_on(text)]):
            return
        is_kept = len(texts) == 1 and not self._has_encoder
        if is_kept:
            caches = self._caches_that_begin(texts[0])
        else:
            caches = Caches(self._module, self._recipe, texts, [text.greatest_length for text in texts])
        active = list(zip(caches.seats, texts, strict=True))
        try:
            for seat, text in active:
                self._read_prompt(caches, seat, text)
            yield
            while active := [(seat, text) for seat, text in active if self._can_go_on(text)]:
                for group in self._groups(active):
                    caches.extend(group, 1)
                yield
        except GeneratorExit:
            pass  # Between calls, unlike an error or an interrupt, after which the cache may hold anything.
        if is_kept:
            self._idle.append(caches)

    def _can_go_on(self, text: Text) -> bool:
        return not text.is_finished and len(text.tokens) < self.context

    def _caches_that_begin(self, text: Text) -> Caches:
        try:
            caches = self._idle.pop()
        except IndexError:
            return Caches(self._module, self._recipe, [text], [self.context])
        held = caches.seats[0].held
        # The last token is always read again, for its scores.
        pairs = zip(held, text.tokens[:-1], strict=False)
        shared = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        del held[shared if caches.can_rewind or shared == len(held) else 0 :]
        return caches

    def _read_prompt(self, caches: Caches, seat: Seat, text: Text) -> None:
        if text.source is not None:
            caches.encode(seat, text.source)
        length = len(text.tokens)
        while (left := length - len(seat.held)) > 0:
            count = min(left, self._recipe.longest_chunk)
            caches.extend([(seat, text)], count if count >= self._recipe.shortest_chunk else 1)

    def _groups(self, active: list[tuple[Seat, Text]]) -> list[list[tuple[Seat, Text]]]:
        """Without padding, only texts of the same lengths can share a call."""
        groups = defaultdict(list)
        for seat, text in active:
            lengths = () if self._recipe.padding else (len(seat.held), seat.source_length)
            groups[text.samples, lengths].append((seat, text))
        return list(groups.values())


def _result(prompt: Prompt, text: Text) -> Any:
    return text.speller.finish() if prompt.wants_text and text.speller else text.written


def load_generator(
    path: PathLike, *, device: str | None = None, weights: Weights | None = None, threads: int | None = None
) -> Generator:
    """Loads a saved generator. The options are those of `load`."""
    module = load(path, device=device, weights=weights, threads=threads)
    if (recipe := module._session.program.manifest.attachments.get(ATTACHMENT)) is None:
        raise LoadError(f"{path} is a module, but not a generator\n  try: fxkiln.load, or `fxkiln run`")
    return Generator(module, Recipe.decode(recipe, str(path)))
