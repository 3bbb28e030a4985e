"""Tells apart the forms in which a prompt, or a batch of them, may be given."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import CallError
from ..._base.signature import TensorType
from ..tensors import as_array
from .language import Translator


@dataclass(frozen=True)
class Prompt:
    """Token ids, or an encoder's input features."""

    values: np.ndarray
    wants_text: bool


class PromptReader:
    """The translator is made only on demand, since ids need no tokenizer."""

    def __init__(
        self,
        translator: Callable[[], Translator | None],
        features: TensorType | None,
        variables: Mapping[str, Any],
    ) -> None:
        self._translator, self._features, self._variables = translator, features, variables

    def read(self, given: Any) -> tuple[list[Prompt], bool]:
        """The prompts, and whether they came as a batch."""
        if (prompt := self._single(given)) is not None:
            return [prompt], False
        prompts = [self._single(each) for each in given]
        if None in prompts:
            raise CallError("a batch is a list of prompts, and cannot hold further lists of them")
        return [prompt for prompt in prompts if prompt is not None], True

    def _single(self, given: Any) -> Prompt | None:
        if self._features is not None:
            return self._as_features(given, self._features)
        if isinstance(given, str):
            return self._as_ids(self._needed_translator().encode(given), wants_text=True)
        if hasattr(given, "__dlpack__"):
            array = as_array(given)
            return None if array.ndim == 2 else self._as_ids(array, wants_text=False)
        if not isinstance(given, Sequence) or isinstance(given, bytes):
            raise CallError(
                "a prompt is a string, a list of token ids or a list of messages, "
                f"not a {type(given).__name__}"
            )
        if given and all(isinstance(each, Mapping) for each in given):
            return self._as_ids(
                self._needed_translator().encode_chat(given, self._variables), wants_text=True
            )
        if all(isinstance(each, numbers.Number) for each in given):
            return self._as_ids(given, wants_text=False)
        return None

    def _needed_translator(self) -> Translator:
        if (translator := self._translator()) is None:
            raise CallError(
                "this generator has no tokenizer, so it takes token ids\n"
                "  try: compile_generator(model, tokenizer=tokenizer)"
            )
        return translator

    @staticmethod
    def _as_ids(ids: Any, wants_text: bool) -> Prompt:
        array = np.asarray(ids)
        if array.size == 0:
            raise CallError("the prompt is empty")
        if array.ndim != 1 or array.dtype.kind not in "iu" or array.astype(np.int64).min() < 0:
            raise CallError("token ids must be a list of whole numbers from 0")
        return Prompt(array.astype(np.int64), wants_text)

    def _as_features(self, given: Any, kind: TensorType) -> Prompt | None:
        if hasattr(given, "__dlpack__"):
            array = as_array(given)
            if array.shape == kind.shape and dtypes.name_of(array.dtype) in dtypes.FLOATS:
                return Prompt(array.astype(dtypes.NUMPY[kind.dtype]), self._translator() is not None)
            if array.shape[1:] == kind.shape:
                return None
            found = dtypes.spell(dtypes.type_of(array))
        elif isinstance(given, list | tuple):
            return None
        else:
            found = f"a {type(given).__name__}"
        raise CallError(f"the model takes features of {dtypes.spell(kind)}, or a batch of them; got {found}")
