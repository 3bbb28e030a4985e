"""Measures the memory of a process that only loads a module and calls it."""

import json
import subprocess
import sys
from pathlib import Path

from ..._base import machine
from ..._runtime.module import load
from ..._runtime.program import CompiledProgram
from ..._runtime.sampling import random_inputs
from ..._runtime.trees import arguments


def peak_bytes(module: Path, threads: int, symbols: dict[str, int]) -> int | None:
    """None if the process failed, as it does when random inputs trip a guard."""
    command = [sys.executable, "-P", "-m", __name__, str(module), str(threads), json.dumps(symbols)]
    done = subprocess.run(command, capture_output=True, text=True)
    return int(done.stdout.split()[-1]) if done.returncode == 0 else None


def _measure(path: str, threads: str, symbols: str) -> int:
    module = load(path, threads=int(threads))
    samples = CompiledProgram.read(Path(path)).manifest.samples["main"]
    module(
        *arguments(module.signature, random_inputs(module.signature, samples, symbols=json.loads(symbols)))
    )
    return machine.peak_resident_bytes()


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
