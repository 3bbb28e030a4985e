"""Between text and tokens, with the model's tokenizer and chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from ..._base.errors import CallError, UsageError
from .recipe import Language


class Translator:
    def __init__(self, language: Language) -> None:
        try:
            from tokenizers import Tokenizer
        except ImportError as error:
            raise _extra_needed(error) from error
        self._language = language
        self.tokenizer = Tokenizer.from_str(language.tokenizer)
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise CallError(f"the prompt is not valid Unicode at character {error.start}") from error
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        if self._language.chat_template is None:
            raise CallError("the model has no chat template\n  try: give the prompt as a string")
        if not all("role" in message for message in messages):
            raise CallError('each message needs a role, as in {"role": "user", "content": "Hello"}')
        environment = _environment()
        given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
        try:
            template = _compiled(environment, self._language.chat_template)
            text = template.render({**self._language.special_tokens, **given, "messages": messages})
        except Exception as error:  # A template can raise whatever the operators and filters that it uses do.
            raise CallError(f"the model's chat template refused these messages: {error}") from error
        return self.encode(text, add_special_tokens=False)


class Speller:
    """Turns tokens into text as they come. The text ends with the first stop string in it."""

    def __init__(self, translator: Translator, stop_strings: Sequence[str]) -> None:
        from tokenizers.decoders import DecodeStream

        self._tokenizer, self._stop_strings = translator.tokenizer, stop_strings
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        # A stop string may be, or hold, a special token, which the text leaves out.
        self._special = {
            number: token.content
            for number, token in self._tokenizer.get_added_tokens_decoder().items()
            if token.special
        }
        self._heard = ""
        self.text = ""
        self.has_stopped = False

    def add(self, token: int) -> None:
        self._tokens.append(token)
        piece = self._stream.step(self._tokenizer, token) or ""
        if self._stop_strings:
            before = self._heard[-max(map(len, self._stop_strings)) :]
            self._heard = before + piece + self._special.get(token, "")
            places = (
                (self._heard.find(stop, max(len(before) - len(stop) + 1, 0)), stop)
                for stop in self._stop_strings
            )
            if ends := [place + len(stop) for place, stop in places if place >= 0]:
                piece, self.has_stopped = piece[: min(ends) - len(before)], True
        self.text += piece

    def finish(self) -> str:
        """The whole text, with any character whose bytes were cut short."""
        if not self.has_stopped:
            self.text += self._tokenizer.decode(self._tokens, skip_special_tokens=True)[len(self.text) :]
        return self.text


def _extra_needed(error: ImportError) -> UsageError:
    return UsageError(f"text needs the package {error.name}\n  try: pip install tokenizers jinja2")


@functools.lru_cache(maxsize=8)
def _compiled(environment: Any, template: str) -> Any:
    return environment.from_string(template)


@functools.cache
def _environment() -> Any:
    """Jinja's sandbox, with what transformers gives its templates."""
    try:
        from jinja2 import TemplateError, ext, sandbox
    except ImportError as error:
        raise _extra_needed(error) from error

    class Generation(ext.Extension):
        """Marks the assistant's words for training, and otherwise does nothing."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    # Jinja's own would escape HTML.
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment
