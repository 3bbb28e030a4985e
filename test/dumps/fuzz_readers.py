"""Fuzzes the readers: anything but a Graph or an fxkiln.Error, or a hang, is a finding.

    python test/dumps/fuzz_readers.py CORPUS_FOLDER -max_total_time=1200

An empty folder is first filled from PyTorch's printers and the tests' dumps. Runs resume from it.
Other options are libFuzzer's; a file in place of the folder replays that one input.
"""

import ast
import json
import logging
import os
import random
import re
import signal
import sys
import warnings
from pathlib import Path

import atheris
import torch

import fxkiln
import fxkiln._decompose.build

with atheris.instrument_imports(include=["fxkiln._sources.dumps"]):
    import fxkiln._sources.dumps.build
    import fxkiln._sources.dumps.dialect.interpreter
    import fxkiln._sources.dumps.fx_code.exported
    import fxkiln._sources.dumps.fx_code.repro
    import fxkiln._sources.dumps.fx_code.statements
    import fxkiln._sources.dumps.listing
    from fxkiln._sources.dumps import ReaderFault, read_text
    from fxkiln._sources.dumps.dialect import syntax, worker

HERE = Path(__file__).parent
TOKEN = re.compile(rb"[\w.]+|\S")
EXTREMES = [
    b"0",
    b"-1",
    b"1",
    b"99999999999",
    b"9223372036854775807",
    b"None",
    b"[]",
    b"()",
    b"s0",
    b"nan",
    b"''",
]


def parse_in_fork(text, line):
    """As the product does it, but without the start of a new interpreter for every input."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        for fatal in (signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE, signal.SIGBUS):
            signal.signal(fatal, signal.SIG_DFL)
        try:
            with open(writing, "w") as pipe:
                json.dump(worker.describe(text), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        reply = pipe.read()
    if os.waitpid(child, 0)[1] != 0:
        raise fxkiln.ReadError("MLIR's parser crashed", line=line)
    return json.loads(reply)


def read_one(data):
    try:
        read_text(data, select=0)
    except ReaderFault:
        raise
    except fxkiln.Error as error:
        str(error)


def mutate(data, max_size, seed):
    """Changes whole tokens and lines as well as bytes, since most changed bytes only break the syntax."""
    rng = random.Random(seed)
    tokens, lines = list(TOKEN.finditer(data)), data.split(b"\n")
    choice = rng.random()
    if choice < 0.35 or not tokens:
        return atheris.Mutate(data, max_size)
    if choice < 0.85:
        old = rng.choice(tokens)
        alike = [token[0] for token in tokens if token[0][:1].isalnum() == old[0][:1].isalnum()]
        return (data[: old.start()] + rng.choice(rng.choice((alike, EXTREMES))) + data[old.end() :])[
            :max_size
        ]
    lines.insert(rng.randrange(len(lines)), rng.choice(lines))
    if choice < 0.95:
        del lines[rng.randrange(len(lines))]
    return b"\n".join(lines)[:max_size]


def seeds():
    import test_read_python_forms as forms
    from dump_damage import DAMAGES
    from dump_printers import PRINTERS, RandomModel, random_arguments

    texts = [printer(RandomModel(n), random_arguments(n)).text for n, printer in enumerate(PRINTERS.values())]
    yield from texts
    yield from (damage(texts[n % len(texts)]) for n, damage in enumerate(DAMAGES.values()))
    yield from (path.read_text() for path in HERE.parents[1].glob("examples/*.txt"))
    yield str(torch.export.export(forms.Nested(), (torch.ones(3, 3),)))
    yield str(torch.fx.symbolic_trace(forms.small_network()))
    stateful = torch.export.export(forms.Stateful(), (torch.ones(4, 3), torch.ones(2))).run_decompositions({})
    yield from (str(stateful), forms.with_one_line_signature(stateful))
    yield forms.OLD_REPRO.format(before="", after=forms.UNBOUND, parameters="n, state, x")
    yield forms.OLD_REPRO.format(before=forms.LISTED.format(""), after="", parameters="x")
    for path in HERE.glob("test_*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and re.search(
                r"def forward|func\.func|builtin", str(node.value)
            ):
                yield node.value


def main():
    corpus = Path(sys.argv[1])
    if not corpus.exists() or (corpus.is_dir() and not any(corpus.iterdir())):
        corpus.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(seeds()):
            (corpus / f"seed-{number}").write_bytes(seed if isinstance(seed, bytes) else seed.encode())
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    syntax.run_parser = parse_in_fork
    read_one((HERE.parents[1] / "examples" / "mlp_block.txt").read_bytes())  # Loads what torch imports late.
    defaults = ["-timeout=20", "-max_len=12000", "-rss_limit_mb=3000", f"-artifact_prefix={corpus.parent}/"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], read_one, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
