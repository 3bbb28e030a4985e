"""The on-disk compile cache. It never fails a compile: an entry that cannot be read or written is a miss."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import time
from collections.abc import Callable
from pathlib import Path

from .._base.errors import UsageError
from .._base.files import replacing

_MAGIC = b"fxkiln cache 1\n"
_DIGEST_BYTES = 32
_DEFAULT_MEGABYTES = 1024
_ABANDONED_SECONDS = 3600
# What these produce is hashed into the key instead, or does not reach a module.
_OUTSIDE_THE_WORKER = {
    "_decompose",
    "_diagnose",
    "_graph",
    "_runtime",
    "_sources",
    "_torch",
    "tools",
    "__pycache__",
}


def directory() -> Path | None:
    if os.environ.get("FXKILN_CACHE", "").lower() in ("0", "off", "false", "no"):
        return None
    if chosen := os.environ.get("FXKILN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "fxkiln")


def _limit_bytes() -> float:
    setting = os.environ.get("FXKILN_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        return float(setting) * 2**20
    except ValueError:
        raise UsageError(f"FXKILN_CACHE_MB must be a number, got {setting!r}") from None


@functools.cache
def _compiler_identity() -> bytes:
    digest = hashlib.sha256()
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        digest.update(importlib.metadata.version("iree-base-compiler").encode())
    for parent, directories, files in os.walk(Path(__file__).parents[1], followlinks=True):
        directories[:] = sorted(set(directories) - _OUTSIDE_THE_WORKER)
        for name in sorted(files):
            with contextlib.suppress(OSError):
                digest.update(name.encode() + hashlib.sha256(Path(parent, name).read_bytes()).digest())
    return digest.digest()


def key(*parts: bytes | str) -> str:
    digest = hashlib.sha256(_compiler_identity())
    for part in parts:
        digest.update(hashlib.sha256(part if isinstance(part, bytes) else part.encode()).digest())
    return digest.hexdigest()


def fetch_or_build(entry_key: str | None, build: Callable[[], bytes]) -> bytes:
    """With no key, only builds."""
    root = directory()
    if root is None or entry_key is None:
        return build()
    limit = _limit_bytes()
    path = root / f"{entry_key}.entry"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        payload = stored[len(_MAGIC) + _DIGEST_BYTES :]
        if stored.startswith(_header(entry_key, payload)):
            with contextlib.suppress(OSError):
                os.utime(path)
            return payload

    payload = build()
    with contextlib.suppress(OSError, UsageError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(path) as file:
            file.writelines([_header(entry_key, payload), payload])
        _evict(root, limit)
    return payload


def _header(entry_key: str, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(entry_key.encode() + payload).digest()


def _evict(root: Path, limit: float) -> None:
    """Drops the least recently used entries, and what killed writers left behind."""
    entries = []
    for entry in os.scandir(root):
        with contextlib.suppress(OSError):
            status = entry.stat()
            if entry.name.endswith(".entry"):
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
            elif entry.name.startswith(".fxkiln-") and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                os.unlink(entry.path)
    kept = 0
    for _, size, path in sorted(entries, reverse=True):
        kept += size
        if kept > limit:
            Path(path).unlink(missing_ok=True)
