"""The `fxkiln-runtime` program."""

import sys
from collections.abc import Sequence

from .tools import program
from .tools.commands import devices, generate, run


def main(argv: Sequence[str] | None = None) -> int:
    commands = {"run": run, "generate": generate, "devices": devices}
    return program.execute(program.parser_for("fxkiln-runtime", "Run what fxkiln compiled.", commands), argv)


if __name__ == "__main__":
    sys.exit(main())
