"""The text-generation example gives eager's greedy tokens, in a process that never imports torch."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "text_generation"
STEPS = 64
GENERATE = """
    import runpy, sys
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    assert "torch" not in sys.modules
"""


def eager_tokens(source, message):
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(source)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": message}]
        message = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    tokens, cache, chosen = torch.tensor([tokenizer.encode(message)]), None, []
    for _ in range(STEPS):
        with torch.no_grad():
            result = model(tokens, past_key_values=cache)
        tokens, cache = result.logits[:, -1:].argmax(-1), result.past_key_values
        chosen.append(tokens.item())
    return chosen


@pytest.fixture
def check(tmp_path, monkeypatch, run_python):
    def run(source, message):
        monkeypatch.setattr(sys, "argv", ["build.py", str(source), str(tmp_path / "built")])
        runpy.run_path(str(EXAMPLE / "build.py"), run_name="__main__")
        command = (GENERATE, EXAMPLE / "generate.py", tmp_path / "built", message)
        want = eager_tokens(source, message)
        assert len(set(want)) > 8
        assert [int(token) for token in run_python(*command, "--ids").split()] == want
        first_word = hf.AutoTokenizer.from_pretrained(source).decode(want[:1])
        assert run_python(*command, "--steps=2").startswith(first_word)

    return run


def test_a_small_llama(folder, check):
    check(folder, "w7 w31 w4 w4 w19 w8")


@pytest.mark.slow
def test_pretrained_smollm2(check):
    check("HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?")
