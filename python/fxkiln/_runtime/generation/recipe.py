"""What a generator's module needs said about it, and the arguments that its entry points share.

`step` continues one text by a token, `step_batch` several, and `read` one by a chunk of its prompt. Each
takes (tokens, places, past, source_span, marks, dials, candidates, chosen, *caches). An encoder-decoder's
`encode` takes (source, places, *the caches that have source slots).
"""

import enum
from dataclasses import dataclass, field
from typing import Any

from ..._base import codec
from ..._base.errors import LoadError

FORMAT_VERSION = 1
ATTACHMENT = "generator"

# The dynamic size of a cache says what it holds: keys or values of the texts or of their sources, or a state
# for each text. All the texts of a batch lie one after another along it.
SLOTS, SOURCE_SLOTS, ROWS = "slots", "source_slots", "rows"
# With padding, a model never sees a past of 0 or 1, at which many take another path.
LEAST_PADDING = 2
# What an entry point chooses if the model's scores are not numbers, or if every token is banned.
NO_TOKEN = -1


class Place(enum.IntEnum):
    """The columns of `places`. A window ends where its text does, so any padding is at its start."""

    WINDOW = 0
    LENGTH = 1
    ROW = 2
    SOURCE_WINDOW = 3
    SOURCE_LENGTH = 4


class Dial(enum.IntEnum):
    """The columns of `dials`."""

    PENALTY = 0
    TEMPERATURE = 1
    TOP_K = 2
    TOP_P = 3
    MIN_P = 4
    DRAW = 5


class Mark(enum.IntEnum):
    """What `marks` says of each token of the vocabulary."""

    PLAIN = 0
    SEEN = 1
    BANNED = 2


@dataclass(frozen=True)
class Language:
    """A `tokenizers` JSON file, and the chat template with the special tokens that it names."""

    tokenizer: str
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    context: int
    # How many tokens have a score, and how many a prompt may use.
    vocabulary: int
    input_vocabulary: int
    # The most texts in a step, and the fewest and most tokens in a call of `read`.
    batch: int
    shortest_chunk: int
    longest_chunk: int
    # Windows are padded to a multiple of this, so that their sizes recur. 0 if the model allows no padding.
    padding: int
    widest_window: int
    # Of the encoder's result, if its input has a fixed shape.
    source_length: int | None
    settings: dict[str, Any]
    language: Language | None
    version: int = FORMAT_VERSION

    def encode(self) -> str:
        return codec.encode(self).decode()

    @staticmethod
    def decode(text: str, origin: str) -> "Recipe":
        try:
            if (version := codec.decode(_Versioned, text.encode()).version) != FORMAT_VERSION:
                raise LoadError(
                    f"{origin} is a generator of format version {version}, and this fxkiln reads version "
                    f"{FORMAT_VERSION}: compile it again"
                )
            return codec.decode(Recipe, text.encode())
        except (ValueError, TypeError) as error:
            raise LoadError(f"{origin} is damaged: its generator's settings cannot be read") from error


@dataclass(frozen=True)
class _Versioned:
    version: int
