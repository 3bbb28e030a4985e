"""Saves what made a compile fail in a directory of its own, with the command that fails on it again."""

import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._base.errors import Error


def attach(error: Error, name: str, contents: bytes, command: Sequence[str]) -> None:
    """Adds the command to the message of `error`. "{}" in `command` stands for the file called `name`."""
    try:
        directory = Path(tempfile.mkdtemp(prefix="fxkiln-repro-"))
        (directory / name).write_bytes(contents)
        line = shlex.join(str(directory / name) if word == "{}" else word for word in command)
        (directory / "reproduce.sh").write_text(f"#!/bin/sh\nexec {line}\n")
    except OSError as problem:
        error.args = (f"{error}\n  no reproducer was saved: {problem}",)
        return
    error.args = (f"{error}\n  reproduce: {line}",)
    error.reproducer, error.command = str(directory), line
