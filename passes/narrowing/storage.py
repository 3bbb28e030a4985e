"""The narrow weights of one module. Its functions share them, and a tied head shares its embedding's."""

from collections.abc import Collection
from dataclasses import replace

from ..._base.encodings import Encoding
from ..loops.buffer import Buffer
from ..loops.index import as_index


class NarrowWeights:
    def __init__(self) -> None:
        self._named: dict[Encoding, Encoding] = {}
        self._buffers: dict[str, list[Buffer]] = {}

    def buffers(self, unnamed: Encoding) -> list[Buffer]:
        """The values, then any scales."""
        if unnamed not in self._named:
            name = f"{unnamed.source}:{unnamed.precision}"
            count = sum((e.source, e.precision) == (unnamed.source, unnamed.precision) for e in self._named)
            encoding = self._named[unnamed] = replace(unnamed, name=f"{name}.{count}" if count else name)
            self._buffers[encoding.name] = [
                Buffer(tuple(as_index(int(size)) for size in kind.shape), kind.dtype, "weight", part)
                for part, kind in encoding.types.items()
            ]
        return self._buffers[self._named[unnamed].name]

    def encodings(self, still_read: Collection[str]) -> list[Encoding]:
        return [replace(each, replaces_source=each.source not in still_read) for each in self._named.values()]
