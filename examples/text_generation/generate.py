"""Generates text greedily from a folder that build.py wrote. Imports neither torch nor a compiler.

python examples/text_generation/generate.py smollm "Why is the sky blue?"
"""

import argparse
from pathlib import Path

import fxkiln

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("message")
parser.add_argument("--steps", type=int, default=64, help="the most tokens to generate (default: 64)")
parser.add_argument("--ids", action="store_true", help="print token numbers, and ignore the end token")
options = parser.parse_args()

generator = fxkiln.load_generator(options.folder / "model.vmfb")
prompt = [{"role": "user", "content": options.message}] if generator.chat_template else options.message
settings = {"max_new_tokens": options.steps, "do_sample": False}
if options.ids:
    print(*generator.generate(generator.encode(prompt), eos_token_id=None, **settings))
else:
    for piece in generator.stream(prompt, **settings):
        print(piece, end="", flush=True)
    print()
