"""Tokens a second, beside llama.cpp on the same threads.

    python benchmarks/generation.py small large --llama llama.cpp/build/bin --folder /tmp/generators

`--llama` holds llama-bench and llama-quantize, built with GGML_NATIVE=ON. Writing its files needs the package
`gguf`. What has been compiled or quantised stays in `--folder`, and is not made again.
"""

import argparse
import functools
import json
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np

import fxkiln
from fxkiln._base import machine

_PEER_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
_CONTEXT, _WRITTEN, _BATCH = 4096, 64, 8


@functools.lru_cache(maxsize=1)
def _model(name: str) -> Any:
    """SmolLM2-135M, or the shape of Llama 3.2 1B with random weights."""
    import torch
    import transformers as hf

    if name == "small":
        return hf.AutoModelForCausalLM.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
        )
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = hf.LlamaConfig(
        vocab_size=128256,
        num_hidden_layers=16,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        **sizes,
    )
    return hf.LlamaForCausalLM(config)


def _write_gguf(model: Any, path: Path) -> None:
    """With no tokenizer, and with the rotary pairs in transformers' order: it is only timed."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _prepared(name: str, precision: str, options: argparse.Namespace) -> tuple[Path, Path]:
    ours, theirs = (options.folder / f"{name}-{precision}.{suffix}" for suffix in ("vmfb", "gguf"))
    if not ours.exists():
        start, batch = time.perf_counter(), _BATCH if name == "small" else 1
        fxkiln.compile_generator(_model(name), context=_CONTEXT, precision=precision, batch=batch).save(ours)
        print(f"compiled {ours.name} in {time.perf_counter() - start:.0f} s", flush=True)
    if not theirs.exists():
        if not (whole := options.folder / f"{name}.gguf").exists():
            _write_gguf(_model(name), whole)
        command = [options.llama / "llama-quantize", whole, theirs, _PEER_TYPES[precision]]
        subprocess.run(command, check=True, capture_output=True)
    return ours, theirs


def _seconds(generator: fxkiln.Generator, prompts: np.ndarray, count: int) -> float:
    generator.reset()
    start = time.perf_counter()
    generator.generate(prompts, max_new_tokens=count, min_new_tokens=count)
    return time.perf_counter() - start


def _own_rates(generator: fxkiln.Generator, prompt: np.ndarray) -> tuple[float, float]:
    """Reading includes choosing the first token, and writing includes choosing each."""
    generator.generate(prompt[:8], max_new_tokens=2)  # As llama-bench warms up.
    generator.reset()
    start = time.perf_counter()
    tokens = generator.stream(prompt, max_new_tokens=_WRITTEN + 1, min_new_tokens=_WRITTEN + 1)
    times = [time.perf_counter() for _ in tokens]
    return len(prompt) / (times[0] - start), _WRITTEN / (times[-1] - times[0])


def _peer_rates(path: Path, length: int, flash: int, options: argparse.Namespace) -> tuple[float, float]:
    """llama-bench warms up first, and does not choose tokens."""

    def rate(*test: object) -> float:
        settings = ["-m", path, "-t", options.threads, "-fa", flash, "-r", 1, "-o", "json"]
        command = [options.llama / "llama-bench", *settings, *test]
        (result,) = json.loads(subprocess.run(map(str, command), check=True, capture_output=True).stdout)
        return float(result["avg_ts"])

    return rate("-p", length, "-n", 0), rate("-p", 0, "-n", _WRITTEN, "-d", length)


def _in_turns(
    generator: fxkiln.Generator, theirs: Path, prompt: np.ndarray, options: argparse.Namespace
) -> tuple[np.ndarray, np.ndarray]:
    """The medians of both. llama.cpp's are the better of flash attention on and off."""
    own, *peers = np.median(
        [
            [_own_rates(generator, prompt), *(_peer_rates(theirs, len(prompt), on, options) for on in (0, 1))]
            for _ in range(options.rounds)
        ],
        axis=0,
    )
    return own, np.max(peers, axis=0)


def _compare(name: str, precision: str, options: argparse.Namespace) -> None:
    ours, theirs = _prepared(name, precision, options)
    generator = fxkiln.load_generator(ours, threads=options.threads)
    random = np.random.default_rng(0)
    _seconds(generator, random.integers(3, 40_000, 128), 4)
    for length in options.lengths:
        rates = _in_turns(generator, theirs, random.integers(3, 40_000, length), options)
        cells = (
            f"{own:,.0f} / {peer:,.0f} = **{own / peer:.2f}**"
            if own > 100
            else f"{own:.1f} / {peer:.1f} = **{own / peer:.2f}**"
            for own, peer in zip(*rates, strict=True)
        )
        print(f"| {name} | {precision} | {length:,} | {' | '.join(cells)} |", flush=True)
    if name == "small":
        prompts = random.integers(3, 40_000, (_BATCH, 128))
        rounds = [
            [
                _seconds(generator, each, _WRITTEN + 1) - _seconds(generator, each, 1)
                for each in (prompts[0], prompts)
            ]
            for _ in range(options.rounds)
        ]
        alone, together = np.median(rounds, axis=0)
        print(
            f"{name}, {precision}: {_BATCH} texts write {_BATCH * alone / together:.2f} times as fast as one"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=["small", "large"])
    parser.add_argument("--llama", type=Path, required=True)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--precisions", nargs="+", choices=list(_PEER_TYPES), default=list(_PEER_TYPES))
    parser.add_argument("--lengths", nargs="+", type=int, default=[128, 2000], help="of the prompts")
    parser.add_argument("--threads", type=int, default=machine.core_count())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Precision | Prompt | Reading, ours / llama.cpp | Writing |\n|---|---|--:|--:|--:|")
    for name in options.models:
        for precision in options.precisions:
            _compare(name, precision, options)


if __name__ == "__main__":
    main()
