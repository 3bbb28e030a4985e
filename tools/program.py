"""What every program with commands does: parses its arguments, and turns failures into exit statuses."""

import argparse
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Mapping, Sequence
from types import FrameType, ModuleType

from .._base.errors import Error
from .._base.version import VERSION
from . import terminal

_INTERNAL_FAILURE = 3


def configure(parser: argparse.ArgumentParser, command: ModuleType) -> None:
    """A command has a docstring, `configure(parser)` and `main(arguments) -> exit status`."""
    command.configure(parser)
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    parser.set_defaults(main=command.main)


def add_version(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", action="version", version=f"fxkiln {VERSION}")


def parser_for(name: str, description: str, commands: Mapping[str, ModuleType]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=name,
        description=description,
        epilog="Exit status: 0 success, 1 a failed comparison, 2 bad usage or input, "
        "3 a compiler or device failure.",
        allow_abbrev=False,
    )
    add_version(parser)
    parser.add_argument("--debug", dest="debug_first", action="store_true", help=argparse.SUPPRESS)
    choices = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for word, command in commands.items():
        summary = command.__doc__
        configure(choices.add_parser(word, help=summary, description=summary, allow_abbrev=False), command)
    return parser


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwinds, so that temporary files and the compiler's process are cleaned up."""
    raise SystemExit(128 + number)


def execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    arguments, rest = parser.parse_known_args(argv)
    passes_flags_on = hasattr(arguments, "iree_flags")
    if unknown := [word for word in rest if not (passes_flags_on and word.startswith("--iree-"))]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.iree_flags = rest
    debug = arguments.debug or getattr(arguments, "debug_first", False)

    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        with terminal.progress(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: terminal.note(f"note: {message}")  # type: ignore[assignment, misc]
            status: int = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        terminal.note("interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes standard output again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if debug:
            traceback.print_exc()
        elif isinstance(error, Error):
            terminal.note(f"error: {error}")
        elif isinstance(error, MemoryError | OSError):
            terminal.note(f"error: {str(error) or 'out of memory'}")
        else:
            terminal.note(
                f"internal error: {type(error).__name__}: {error}\n  try: --debug, for the traceback"
            )
        return error.exit_status if isinstance(error, Error) else _INTERNAL_FAILURE
    finally:
        signal.signal(signal.SIGTERM, previous)
