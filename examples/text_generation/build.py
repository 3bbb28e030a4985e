"""Compiles a Hugging Face language model into one module with two entry points, prefill and decode.

    python examples/text_generation/build.py HuggingFaceTB/SmolLM2-135M-Instruct smollm

writes the module, its weights and the tokenizer to the folder `smollm`, for generate.py.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers

import fxkiln

MESSAGE = "{message}"


class Generator(torch.nn.Module):
    """The model and its key-value cache. The cache is in buffers, so it becomes the module's state."""

    def __init__(self, model: transformers.PreTrainedModel, context: int) -> None:
        super().__init__()
        self.model = model
        self.cache = transformers.StaticCache(model.config, max_cache_len=context)
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.int64), past_key_values=self.cache)  # Allocates it.
        self.cache.reset()
        for index, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}_{index}", getattr(layer, name), persistent=False)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Starts a new text, and returns the logits of the token after `tokens`."""
        return self._extend(tokens, restart=True)

    def decode(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._extend(tokens, restart=False)

    def _extend(self, tokens: torch.Tensor, restart: bool) -> torch.Tensor:
        for layer in self.cache.layers if restart else ():
            layer.cumulative_length.zero_()
        return self.model(tokens, past_key_values=self.cache, logits_to_keep=1).logits[0, -1]


def compile_generator(model: transformers.PreTrainedModel, context: int, target: str) -> fxkiln.Module:
    generator = Generator(model, context)
    prompt = torch.zeros(1, 4, dtype=torch.int64)
    length = torch.export.Dim("length", max=context)
    graphs = {
        "prefill": fxkiln.capture(generator.prefill, (prompt,), dynamic_shapes=({1: length},)),
        "decode": fxkiln.capture(generator.decode, (prompt[:, :1],)),
    }
    return fxkiln.compile(graphs, target=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--context", type=int, default=256, help="the most tokens in a text (default: 256)")
    parser.add_argument("--target", default="cpu")
    options = parser.parse_args()

    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    template = MESSAGE
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": MESSAGE}]
        template = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    options.folder.mkdir(parents=True, exist_ok=True)
    compile_generator(model, options.context, options.target).save(options.folder / "model.vmfb")
    tokenizer.backend_tokenizer.save(str(options.folder / "tokenizer.json"))
    settings = {"template": template, "end": tokenizer.eos_token_id, "context": options.context}
    (options.folder / "settings.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main()
