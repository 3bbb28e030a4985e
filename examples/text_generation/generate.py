"""Generates text greedily from a folder that build.py wrote. Imports neither torch nor a compiler.

python examples/text_generation/generate.py smollm "Why is the sky blue?"
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import fxkiln


def greedy_tokens(module: fxkiln.Module, prompt: list[int]) -> Iterator[int]:
    logits = module["prefill"](np.array([prompt], np.int64))
    while True:
        token = int(logits.argmax())
        yield token
        logits = module["decode"](np.array([[token]], np.int64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("message")
    parser.add_argument("--steps", type=int, default=64, help="the most tokens to generate (default: 64)")
    parser.add_argument("--ids", action="store_true", help="print token numbers, and ignore the end token")
    options = parser.parse_args()

    settings = json.loads((options.folder / "settings.json").read_text())
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json"))
    text = settings["template"].replace("{message}", options.message)
    prompt = tokenizer.encode(text, add_special_tokens=text == options.message).ids
    if not 0 < len(prompt) <= settings["context"] - options.steps:
        parser.error(
            f"{len(prompt)} tokens and {options.steps} more do not fit a context of {settings['context']}"
        )

    tokens = itertools.islice(
        greedy_tokens(fxkiln.load(options.folder / "model.vmfb"), prompt), options.steps
    )
    if options.ids:
        print(*tokens)
        return
    stream = DecodeStream(skip_special_tokens=True)
    for token in itertools.takewhile(lambda token: token != settings["end"], tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
