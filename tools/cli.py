"""The `fxkiln` and `fxkiln-compile` programs."""

import argparse
import sys
from collections.abc import Sequence

from . import program
from .commands import bench, check, compile, devices, generate, inspect, reduce, run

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


def main(argv: Sequence[str] | None = None) -> int:
    description = "Compile PyTorch graphs into IREE modules, and run them."
    return program.execute(program.parser_for("fxkiln", description, COMMANDS), argv)


def compile_main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fxkiln-compile", description=compile.__doc__, allow_abbrev=False)
    program.add_version(parser)
    program.configure(parser, compile)
    return program.execute(parser, argv)


if __name__ == "__main__":
    sys.exit(main())
