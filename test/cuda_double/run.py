"""Runs a command with the double as its CUDA driver: python test/cuda_double/run.py COMMAND..."""

import os
import sys

from library import NoCompilerError, environment

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
    except (NoCompilerError, OSError) as error:
        sys.exit(f"cannot run {sys.argv[1]}: {error}")
