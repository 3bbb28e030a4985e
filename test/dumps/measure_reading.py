"""Measures how reading scales: python test/dumps/measure_reading.py DUMP

DUMP is one flat graph from print_readable. It is read as it is, with its body repeated ten times,
and in the middle of a 100 MB log, each in a new process after a small dump has loaded PyTorch.
"""

import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SMALL = Path(__file__).resolve().parents[2] / "examples" / "mlp_block.txt"
PREFIX = "V0123 10:01:52.787000 3104603 torch/_dynamo/output_graph.py:1291] [0/0] "
NOISE = (
    "TRACE LOAD_FAST self []",
    "TRACE starts_line /model.py:12 in forward (Net.forward) [inline depth: 2]",
    "TRACE CALL_FUNCTION 1 [NNModuleVariable(), TensorVariable()]",
)
LOG_BYTES = 100_000_000


def repeated(text, times):
    parameters, body, results = re.search(
        r"def forward\(self, (.*)\):\n((?s:.*?))^ +return [(\[](.*?),?[)\]]", text, re.MULTILINE
    ).groups()
    names = set(re.findall(r"(?m)^ +(\w+)(?::| =)", body) + re.findall(r"(\w+): ", parameters))

    def copies(part):
        pieces = re.split(r"(?<![\w.])(\w+)", part)
        return ["".join(f"{word}_c{n}" if word in names else word for word in pieces) for n in range(times)]

    return (
        f"def forward(self, {', '.join(copies(parameters))}):\n{''.join(copies(body))}"
        f"        return ({', '.join(copies(results))},)\n"
    )


def in_a_log(text):
    noise = "".join(f"{PREFIX}[__trace_bytecode] {line}\n" for line in NOISE)
    half = noise * (LOG_BYTES // 2 // len(noise) + 1)
    return half + "".join(f"{PREFIX}[__graph_code] {line}\n" for line in text.split("\n")) + half


def measure(path):
    from fxkiln._sources.dumps import read

    read(SMALL)
    memory, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    read(path)
    seconds = time.process_time() - start
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    print(f"{path.stem}: {path.stat().st_size / 1e6:.1f} MB, {seconds:.1f} s of CPU, +{grown / 1024:.0f} MiB")


def main():
    if sys.argv[1] == "--one":
        return measure(Path(sys.argv[2]))
    text = Path(sys.argv[1]).read_text()
    with tempfile.TemporaryDirectory() as folder:
        for name, make in (("once", str), ("tenfold", lambda t: repeated(t, 10)), ("log", in_a_log)):
            (path := Path(folder, f"{name}.txt")).write_text(make(text))
            subprocess.run([sys.executable, __file__, "--one", path], check=True)


if __name__ == "__main__":
    main()
