"""Compiles pretrained Hugging Face models as they are shipped, and compares them with eager.

    python test/models/pretrained.py             every model; downloads about 2 GB the first time
    python test/models/pretrained.py gpt2 t5     those whose names contain one of these words

Exits with status 1 if a model does not compile or does not match.
"""

import argparse
import sys
import time

import torch
import transformers as hf
from torch.export import Dim

import fxkiln
from fxkiln._diagnose.compare import TOLERANCES, compare
from fxkiln._graph.trees import flatten
from fxkiln._sources.live.results import opened

BATCH = Dim("batch")


def padded_text(config, batch, length):
    lengths = torch.randint(1, length + 1, (batch, 1))
    lengths[0] = length
    return {
        "input_ids": torch.randint(config.vocab_size, (batch, length)),
        "attention_mask": (torch.arange(length) < lengths).long(),
    }


def text(config):
    sizes = {0: BATCH, 1: Dim("length", max=config.max_position_embeddings)}
    calls = [padded_text(config, *size) for size in ((2, 16), (1, 1), (1, 37), (5, 128), (3, 1), (1, 512))]
    return calls, {"input_ids": sizes, "attention_mask": sizes}


def translation(config):
    calls = [
        padded_text(config, batch, source)
        | {"decoder_input_ids": torch.randint(config.vocab_size, (batch, target))}
        for batch, source, target in ((2, 16, 7), (1, 33, 2), (3, 5, 20))
    ]
    source, target = {0: BATCH, 1: Dim("source")}, {0: BATCH, 1: Dim("target")}
    return calls, {"input_ids": source, "attention_mask": source, "decoder_input_ids": target}


def speech(config):
    return [
        {
            "input_features": torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions),
            "decoder_input_ids": torch.randint(config.vocab_size, (1, length)),
        }
        for length in (5, 2, 17)
    ], {"decoder_input_ids": {1: Dim("length", max=config.max_target_positions)}}


def images(config):
    return [{"pixel_values": torch.randn(n, 3, 224, 224)} for n in (2, 1, 3)], {"pixel_values": {0: BATCH}}


# Name -> the class that loads it, and a function that gives its calls and their dynamic shapes.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (hf.AutoModel, text),
    "google-bert/bert-base-uncased": (hf.AutoModel, text),
    "openai-community/gpt2": (hf.AutoModelForCausalLM, text),
    "google-t5/t5-small": (hf.AutoModelForSeq2SeqLM, translation),
    "openai/whisper-tiny": (hf.AutoModelForSpeechSeq2Seq, speech),
    "google/vit-base-patch16-224": (hf.AutoModelForImageClassification, images),
    "microsoft/resnet-50": (hf.AutoModelForImageClassification, images),
}


def tensors(result):
    """Those of a model's result, with the contents of its key-value cache."""
    leaves = flatten(result, lambda leaf: opened(leaf, []))[0]
    return [leaf for leaf in leaves if torch.is_tensor(leaf)]


def check(name, options):
    """The comparison of the result that is furthest from eager's."""
    loader, describe = MODELS[name]
    model = loader.from_pretrained(name, dtype=torch.float32).eval()
    torch.manual_seed(0)
    calls, dynamic_shapes = describe(model.config)
    if options.static:
        calls, dynamic_shapes = calls[:1], None
    start = time.perf_counter()
    graph = fxkiln.capture(model, (), calls[0], dynamic_shapes=dynamic_shapes)
    captured = time.perf_counter()
    if options.decompositions:

        def run(**call):
            return graph.evaluate([call[spec.name] for spec in graph.signature.inputs]).outputs
    else:
        run = fxkiln.compile(graph, target=options.target)
    print(f"{name}: capture {captured - start:.1f} s, compile {time.perf_counter() - captured:.1f} s")
    comparisons = []
    for call in calls:
        with torch.no_grad():
            pairs = zip(tensors(run(**call)), tensors(model(**call)), strict=True)
        shapes = [list(value.shape) for value in call.values()]
        comparisons += [
            compare(f"result {index} for {shapes}", *pair, TOLERANCES["f32"])
            for index, pair in enumerate(pairs)
        ]
    return max(comparisons, key=lambda comparison: comparison.error)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--static", action="store_true", help="compile for the first call's shapes only")
    parser.add_argument("--decompositions", action="store_true", help="run the primitives in eager")
    options = parser.parse_args()
    names = [name for name in MODELS if any(word in name for word in options.words)]
    if not names:
        parser.error(f"no such model; the models are {', '.join(MODELS)}")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    failed = False
    for name in names:
        try:
            worst = check(name, options)
            ok, detail = worst.ok, f"worst is {worst}"
        except fxkiln.Error as error:
            ok, detail = False, str(error)
        print(f"{name}: {'matches eager' if ok else 'FAILED'}; {detail}", flush=True)
        failed |= not ok
    return failed


if __name__ == "__main__":
    sys.exit(main())
