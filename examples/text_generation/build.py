"""Compiles a Hugging Face language model into a folder, for generate.py.

python examples/text_generation/build.py HuggingFaceTB/SmolLM2-135M-Instruct smollm
"""

import argparse
from pathlib import Path

import fxkiln

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("folder", type=Path)
parser.add_argument("--context", type=int, default=256, help="the most tokens in a text (default: 256)")
parser.add_argument("--target", default="cpu")
options = parser.parse_args()

options.folder.mkdir(parents=True, exist_ok=True)
generator = fxkiln.compile_generator(options.model, context=options.context, target=options.target, batch=1)
generator.save(options.folder / "model.vmfb")
