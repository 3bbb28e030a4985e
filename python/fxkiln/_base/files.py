"""Writing files so that a reader sees the old contents or the new, never a mixture."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import UsageError

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block ends without an error."""
    try:
        if path.exists() and not path.is_file():
            # A rename would replace the device or pipe itself.
            with path.open("wb") as file:
                yield file
            return
        destination = Path(os.path.realpath(path))
        temporary = destination.with_name(f".fxkiln-{secrets.token_hex(8)}.tmp")
        try:
            with temporary.open("xb") as file:
                yield file
            temporary.replace(destination)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
