"""The `fxkiln` and `fxkiln-compile` programs."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from types import FrameType

from .. import __version__
from .._base.errors import Error
from . import terminal
from .commands import bench, check, compile, devices, generate, inspect, reduce, run

# Each has a docstring, `configure(parser)` and `main(arguments) -> exit status`.
COMMANDS = {
    "compile": compile,
    "run": run,
    "generate": generate,
    "check": check,
    "bench": bench,
    "inspect": inspect,
    "reduce": reduce,
    "devices": devices,
}

_INTERNAL_FAILURE = 3


def _configure(parser: argparse.ArgumentParser, name: str) -> None:
    COMMANDS[name].configure(parser)
    parser.add_argument("--debug", action="store_true", help="show the traceback of an error")
    parser.set_defaults(command=name)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fxkiln",
        description="Compile PyTorch graphs into IREE modules, and run them.",
        epilog="Exit status: 0 success, 1 a failed comparison, 2 bad usage or input, "
        "3 a compiler or device failure.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"fxkiln {__version__}")
    parser.add_argument("--debug", dest="debug_first", action="store_true", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        summary = command.__doc__
        _configure(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False), name)
    return _execute(parser, argv)


def compile_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fxkiln-compile", description=compile.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fxkiln {__version__}")
    _configure(parser, "compile")
    return _execute(parser, argv)


def _terminate(number: int, frame: FrameType | None) -> None:
    """Unwinds, so that temporary files and the compiler's process are cleaned up."""
    raise SystemExit(128 + number)


def _execute(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    arguments, rest = parser.parse_known_args(argv)
    passes_flags_on = hasattr(arguments, "iree_flags")
    if unknown := [word for word in rest if not (passes_flags_on and word.startswith("--iree-"))]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.iree_flags = rest
    debug = arguments.debug or getattr(arguments, "debug_first", False)

    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        with terminal.progress():
            status: int = COMMANDS[arguments.command].main(arguments)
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


if __name__ == "__main__":
    sys.exit(main())
