"""The .vmfb file: IREE's module, then a manifest, then a footer that versions and checks both.

IREE's own tools ignore what follows the module. In version 2 that starts with a whole second file, for
devices that lack something that the first module's kernels use.
"""

import io
import os
import struct
import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal

from .._base import codec
from .._base.encodings import NarrowWeight
from .._base.errors import LoadError
from .._base.report import Report
from .._base.signature import Signature, Weight

# The newest. A file has the oldest version that can describe it: 2 brought narrow weights, and fallbacks.
FORMAT_VERSION = 2

_MAGIC = b"fxkiln\r\n"
# Manifest length, CRC-32 of all that precedes the footer, format version, magic.
_FOOTER = struct.Struct("<QII8s")


@dataclass(frozen=True)
class Requirements:
    """What a device must be to run the module."""

    target: str
    kind: str
    arch: str
    features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sample:
    """How to make up a tensor: `normal` (mean, deviation), `uniform` or `index` (from, below), or `mask`."""

    kind: Literal["normal", "uniform", "index", "mask"] = "normal"
    first: float = 0.0
    second: float = 1.0


@dataclass(frozen=True)
class Manifest:
    requirements: Requirements
    entry_points: dict[str, Signature]
    report: Report
    # Weights that the module only reads while it loads.
    streamed: tuple[str, ...] = ()
    # For each entry point, one for each non-constant input and then each weight.
    samples: dict[str, tuple[Sample, ...]] = field(default_factory=dict)
    # The CRC-32 of each weight that was saved beside the module.
    saved: dict[str, int] = field(default_factory=dict)
    # Text that other parts of fxkiln keep with a module, such as a training step's optimiser.
    attachments: dict[str, str] = field(default_factory=dict)
    # In a file, the length of the second one that it holds.
    fallback_bytes: int = 0

    @property
    def optional_features(self) -> set[str]:
        return {feature for dispatch in self.report.dispatches for feature in dispatch.features}

    @property
    def format_version(self) -> int:
        return 2 if self.report.encodings or self.optional_features else 1

    @property
    def weights(self) -> dict[str, Weight]:
        """What the module reads: the narrow forms of weights stand in for their sources."""
        sources, encodings = self.source_weights, self.report.encodings
        replaced = {each.source for each in encodings if each.replaces_source}
        return {name: weight for name, weight in sources.items() if name not in replaced} | {
            name: NarrowWeight(
                name, kind, role=sources[each.source].role, source=sources[each.source], encoding=each
            )
            for each in encodings
            for name, kind in each.types.items()
        }

    @property
    def source_weights(self) -> dict[str, Weight]:
        """The weights of all entry points. One is state if any entry point mutates it."""
        merged: dict[str, Weight] = {}
        for signature in self.entry_points.values():
            for weight in signature.weights:
                if weight.mutated or weight.name not in merged:
                    merged[weight.name] = weight
        return merged


@dataclass(frozen=True)
class CompiledProgram:
    code: bytes = field(repr=False)
    manifest: Manifest
    # The same program with no optional feature. It is compiled only when a file or a device needs it.
    fallback: "Callable[[], CompiledProgram] | None" = field(default=None, repr=False, compare=False)

    def suited_to(self, features: Collection[str]) -> "CompiledProgram":
        """What a device with those optional features runs."""
        lacking = sorted(self.manifest.optional_features.difference(features))
        if not lacking or self.fallback is None:
            return self
        other = self.fallback()
        note = f"the device lacks {', '.join(lacking)}, so it runs kernels that need none"
        report = replace(other.manifest.report, notes=[*other.manifest.report.notes, note])
        manifest = replace(self.manifest, report=report, streamed=other.manifest.streamed)
        return CompiledProgram(other.code, manifest)

    def write(self, file: BinaryIO) -> None:
        second = io.BytesIO()
        if self.fallback:
            self.fallback().write(second)
        manifest = zlib.compress(codec.encode(replace(self.manifest, fallback_bytes=second.tell())))
        checksum = zlib.crc32(manifest, zlib.crc32(second.getvalue(), zlib.crc32(self.code)))
        footer = _FOOTER.pack(len(manifest), checksum, self.manifest.format_version, _MAGIC)
        file.writelines([self.code, second.getvalue(), manifest, footer])

    @staticmethod
    def is_at(path: Path) -> bool:
        if not path.is_file() or path.stat().st_size < _FOOTER.size:
            return False
        with path.open("rb") as file:
            file.seek(-len(_MAGIC), os.SEEK_END)
            return file.read() == _MAGIC

    @staticmethod
    def read(path: Path) -> "CompiledProgram":
        """Reads the whole file, so that overwriting it later cannot disturb the module."""
        try:
            data = path.read_bytes()
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        return CompiledProgram._decode(data, path)

    @staticmethod
    def _decode(data: bytes, path: Path) -> "CompiledProgram":
        if len(data) < _FOOTER.size or not data.endswith(_MAGIC):
            raise LoadError(f"{path} is not an fxkiln module, or its end is missing")
        body = data[: -_FOOTER.size]
        length, checksum, version, _ = _FOOTER.unpack(data[-_FOOTER.size :])
        if not 1 <= version <= FORMAT_VERSION:
            raise LoadError(
                f"{path} has format version {version}, and this fxkiln reads up to version {FORMAT_VERSION}: "
                "compile it again"
            )
        damaged = LoadError(f"{path} is damaged: its checksum does not match")
        if zlib.crc32(body) != checksum or not 0 < length < len(body):
            raise damaged
        try:
            manifest = codec.decode(Manifest, zlib.decompress(body[-length:]))
            end = len(body) - length - manifest.fallback_bytes
        except (zlib.error, ValueError, TypeError) as error:
            raise damaged from error
        second = body[end:-length]
        return CompiledProgram(
            body[:end], manifest, (lambda: CompiledProgram._decode(second, path)) if second else None
        )
