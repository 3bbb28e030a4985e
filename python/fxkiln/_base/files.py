"""Writing files so that a reader sees the old contents or the new, never a mixture."""

import fcntl
import os
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .errors import UsageError

PathLike = str | os.PathLike[str]

_SECONDS_TO_TAKE_A_LOCK = 60


@dataclass(frozen=True)
class Draft:
    """A hidden file beside `destination`, with the permissions of the file that is there."""

    file: BinaryIO
    path: Path
    destination: Path

    def make_durable(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


@contextmanager
def drafting(path: Path) -> Iterator[Draft]:
    """The draft is removed at the end, unless it has been renamed."""
    destination = Path(os.path.realpath(path))
    draft = destination.with_name(f"{_draft_prefix(destination)}{os.urandom(8).hex()}.partial")
    old = destination.stat() if destination.exists() else None
    try:
        with open(
            draft, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if old else 0o666)
        ) as file:
            lock(file.fileno())
            if old:
                _copy_permissions(old, file.fileno())
            yield Draft(file, draft, destination)
    finally:
        draft.unlink(missing_ok=True)


def _draft_prefix(destination: Path) -> str:
    """Not the name itself, which may already be as long as a name can be."""
    return f".fxkiln-{zlib.crc32(os.fsencode(destination.name)):08x}-"


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    mode = stat.S_IMODE(old.st_mode)
    try:
        os.fchown(descriptor, -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG  # They were given to another group.
    with suppress(OSError):  # Only root may give a file away, and some file systems have no permissions.
        os.fchown(descriptor, old.st_uid, -1)
    with suppress(OSError):
        os.fchmod(descriptor, mode)


def lock(descriptor: int) -> None:
    with suppress(OSError):  # Some network file systems have no locks.
        fcntl.flock(descriptor, fcntl.LOCK_EX)


def remove_abandoned_drafts(path: Path) -> None:
    """Those of writers that were killed. A writer locks its draft before the first byte, until it ends."""
    destination = Path(os.path.realpath(path))
    for draft in destination.parent.glob(f"{_draft_prefix(destination)}*.partial"):
        with suppress(OSError), draft.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_size or time.time() - status.st_mtime > _SECONDS_TO_TAKE_A_LOCK:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                draft.unlink()


@contextmanager
def opened_folder(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def rename_durably(source: Path, destination: Path) -> None:
    source.replace(destination)
    with suppress(OSError), opened_folder(destination.parent) as folder:  # Not every folder can be synced.
        os.fsync(folder)


@contextmanager
def replacing(path: Path, *, durably: bool = False) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block ends without an error.

    With `durably`, that also holds across a power cut.
    """
    with writing(path):
        if path.exists() and not path.is_file():
            # A rename would replace the device or pipe itself.
            with path.open("wb") as file:
                yield file
            return
        if durably:
            remove_abandoned_drafts(path)
        with drafting(path) as draft:
            yield draft.file
            if durably:
                draft.make_durable()
                rename_durably(draft.path, draft.destination)
            else:
                draft.file.flush()
                draft.path.replace(draft.destination)


def is_exported_program(path: PathLike) -> bool:
    """By the name alone: loading one can run code, which a file that looks like a dump must never do."""
    return Path(path).suffix in (".pt2", ".pt", ".pth")
