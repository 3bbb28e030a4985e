"""One text as it is being written: which tokens may come next, and when it is finished."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ..._base.errors import CallError, UsageError
from .language import Speller
from .recipe import NO_TOKEN, Dial, Mark, Recipe
from .settings import Settings


class Text:
    """`opening` has the choices for tokens that follow `prompt`, but are not part of what is written."""

    def __init__(
        self,
        prompt: Sequence[int],
        opening: Sequence[tuple[int, ...]],
        source: np.ndarray | None,
        settings: Settings,
        recipe: Recipe,
        speller: Speller | None,
    ) -> None:
        self.source, self.speller = source, speller
        self.tokens: list[int] = []
        self._settings, self._recipe = settings, recipe
        self._start = len(prompt) + len(opening)
        self._choices = dict(enumerate(opening, len(prompt)))
        self._limit = settings.max_length
        if settings.max_new_tokens is not None:
            self._limit = self._start + settings.max_new_tokens
        least = settings.min_new_tokens
        self._least = settings.min_length if least is None else self._start + least
        self._random = np.random.default_rng(settings.seed)
        self._has_ended = False
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._marks = np.zeros(recipe.vocabulary, np.uint8)
        self._ban(self._marks, settings.suppress_tokens)
        self._check_ids()
        for token in prompt:
            self._append(token)
        self._append_fixed_opening()

    def _check_ids(self) -> None:
        forced = (self._settings.forced_bos_token_id, self._settings.forced_eos_token_id)
        for tokens in (*forced, *self._choices.values()):
            if max(tokens, default=0) >= self._recipe.vocabulary:
                raise UsageError(f"token {max(tokens)} is outside a vocabulary of {self._recipe.vocabulary}")

    @property
    def written(self) -> list[int]:
        return self.tokens[self._start :]

    @property
    def greatest_length(self) -> int:
        context = self._recipe.context
        return context if self._limit is None else min(max(self._limit, self._start), context)

    @property
    def is_finished(self) -> bool:
        return self._has_ended or (
            self._limit is not None and max(len(self.tokens), self._start) >= self._limit
        )

    @property
    def samples(self) -> bool:
        return self._settings.samples and len(self.tokens) >= self._start

    def prepare(self, marks: np.ndarray, dials: np.ndarray) -> None:
        """Fills this text's rows of the arguments with which its next token is chosen."""
        settings, length = self._settings, len(self.tokens)
        dials[Dial.PENALTY] = settings.repetition_penalty
        dials[Dial.TEMPERATURE] = max(settings.temperature, 1e-30)
        dials[Dial.TOP_K] = min(settings.top_k or len(marks), len(marks))
        dials[Dial.TOP_P], dials[Dial.MIN_P] = settings.top_p, settings.min_p
        dials[Dial.DRAW] = self._random.random(dtype=np.float32) if self.samples else 0
        if allowed := self._forced():
            marks[:] = Mark.BANNED
            marks[list(allowed)] = Mark.PLAIN
            return
        marks[:] = self._marks
        if length < self._least:
            self._ban(marks, settings.eos_token_id)
        if length == self._start + (self._start == 1 and bool(settings.forced_bos_token_id)):
            self._ban(marks, settings.begin_suppress_tokens)
        if (size := settings.no_repeat_ngram_size) and length >= size:
            self._ban(marks, self._followers.get(self._last(size - 1), ()))
        for *before, last in settings.bad_words_ids:
            if (before or last not in settings.eos_token_id) and self._last(len(before)) == tuple(before):
                self._ban(marks, [last])

    def _forced(self) -> tuple[int, ...]:
        length = len(self.tokens)
        if length < self._start:
            return self._choices[length]
        if length + 1 == self._limit and self._settings.forced_eos_token_id:
            return self._settings.forced_eos_token_id
        return self._settings.forced_bos_token_id if length == 1 else ()

    def accept(self, token: int) -> None:
        if token == NO_TOKEN:
            raise CallError(
                f"no token can follow the first {len(self.tokens)}: the model's scores are not finite, "
                "or the options ban every token"
            )
        self._append(token)
        if len(self.tokens) <= self._start:
            self._append_fixed_opening()
            return
        self._has_ended = token in self._settings.eos_token_id
        if self.speller is not None:
            self.speller.add(token)
            self._has_ended |= self.speller.has_stopped

    def _append_fixed_opening(self) -> None:
        while len(choices := self._choices.get(len(self.tokens), ())) == 1:
            self._append(choices[0])

    def _append(self, token: int) -> None:
        if (size := self._settings.no_repeat_ngram_size) and len(self.tokens) >= size - 1:
            self._followers[self._last(size - 1)].append(token)
        self.tokens.append(token)
        if token < len(self._marks) and self._marks[token] == Mark.PLAIN:
            self._marks[token] = Mark.SEEN

    def _last(self, count: int) -> tuple[int, ...]:
        return tuple(self.tokens[-count:]) if count else ()

    @staticmethod
    def _ban(marks: np.ndarray, tokens: Sequence[int]) -> None:
        """A model's settings may name tokens that it has no score for."""
        for token in tokens:
            if token < len(marks):
                marks[token] = Mark.BANNED
