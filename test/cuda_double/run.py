"""Runs a command with the double as its CUDA driver."""

import argparse
import os

from library import NoCompilerError, bounds_environment, environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bounds", action="store_true", help="compile kernels that declare their buffers")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    try:
        variables = os.environ | environment() | (bounds_environment() if options.bounds else {})
        os.execvpe(options.program, [options.program, *options.arguments], variables)
    except (NoCompilerError, OSError) as error:
        parser.error(f"cannot run {options.program}: {error}")


if __name__ == "__main__":
    main()
