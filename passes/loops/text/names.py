"""The names that the text gives to buffers, sizes and loops."""

import keyword
import re
from collections import Counter
from collections.abc import Collection

from ..buffer import Buffer

_PREFIXES = {"input": "in", "weight": "w", "literal": "lit", "temporary": "tmp", "output": "out"}
_NUMBERED_BUFFER = re.compile(r"(in|w|lit|tmp|out|state|derived|local|status)\d+")
# Numbers, the values that a kernel supplies, and the names of subexpressions.
_RESERVED = re.compile(r"inf|nan|result|dot|(tap|v)\d+")


def is_identifier(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def unused(name: str, taken: Collection[str]) -> str:
    """Trailing underscores tell apart two things of one name."""
    while name in taken or keyword.iskeyword(name) or _RESERVED.fullmatch(name):
        name += "_"
    return name


class BufferNames(dict[Buffer, str]):
    """A buffer keeps a name that a person chose. The others are numbered afresh, so equal IR prints alike."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._chosen: set[str] = set()

    def __missing__(self, buffer: Buffer) -> str:
        if buffer.label and not _NUMBERED_BUFFER.fullmatch(buffer.label):
            self[buffer] = unused(buffer.label, self._chosen)
            self._chosen.add(self[buffer])
        else:
            prefix = _PREFIXES.get(buffer.role, buffer.role)
            self[buffer] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self[buffer]
