"""In f32, greedy tokens are those of `model.generate`, alone and in a batch."""

import pytest
import torch
import transformers as hf
from tiny_models import FAMILIES, own_tokens, prompts_for, tiny

import fxkiln

LENGTH = {"max_new_tokens": 64, "min_new_tokens": 64}
# Between them and the Llama of the other tests, these have every form of cache.
QUICK = ("whisper",)


def check(model, prompts, **options):
    generator = fxkiln.compile_generator(model, context=112, **options)
    want = [own_tokens(model, prompt, **LENGTH) for prompt in prompts]
    assert len({token for tokens in want for token in tokens}) > 4
    assert [generator.generate(prompt, **LENGTH) for prompt in prompts] == want
    assert generator.generate(prompts, **LENGTH) == want
    return generator


@pytest.mark.parametrize(
    "family", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES]
)
def test_a_family(family):
    model = tiny(family)
    generator = check(model, prompts_for(model, [7, 1, 41]))
    assert not [each for each in generator.report.declined if each.pass_name == "plan-updates"]


LONG_ROPE = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [3.0, 5.0, 7.0, 9.0], "factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "positions", "parameters"),
    [
        ("dynamic", 108, {"factor": 4.0}),
        ("longrope", 432, LONG_ROPE | {"original_max_position_embeddings": 108}),
    ],
)
def test_a_rotary_embedding_that_changes_ends_the_context(kind, positions, parameters):
    rope = {"rope_type": kind, "rope_theta": 100.0, **parameters}
    model = tiny("llama", max_position_embeddings=positions, rope_parameters=rope)
    model(torch.ones(1, 120, dtype=torch.int64))  # This leaves it with the frequencies of a long text.
    generator = check(model, prompts_for(model, [7, 41]))
    assert any("the context is 108 tokens and not 112" in note for note in generator.report.notes)
    assert "forward" not in vars(model.model.rotary_emb)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mistral", "lfm2", "t5"])
def test_on_a_gpu(family, each_gpu):
    model = tiny(family)
    check(model, prompts_for(model, [7, 19]), target=each_gpu)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto", "text"),
    [
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            "CausalLM",
            [{"role": "user", "content": "Why is the sky blue?"}],
        ),
        ("openai-community/gpt2", "CausalLM", "The lighthouse keeper opened the door and"),
        (
            "google/flan-t5-small",
            "Seq2SeqLM",
            "Translate to German: The house by the lake is old, but it is warm.",
        ),
    ],
)
def test_a_pretrained_model(name, auto, text):
    generator, tokenizer = fxkiln.compile_generator(name, batch=1), hf.AutoTokenizer.from_pretrained(name)
    model = getattr(hf, f"AutoModelFor{auto}").from_pretrained(name, dtype=torch.float32)
    if isinstance(text, str):
        ids = tokenizer.encode(text)
    else:
        ids = tokenizer.apply_chat_template(text, add_generation_prompt=True)["input_ids"]
    want = own_tokens(model, ids, **LENGTH)
    assert generator.generate(ids, **LENGTH) == want
    assert generator.generate(text, **LENGTH) == tokenizer.decode(want, skip_special_tokens=True)


@pytest.mark.slow
def test_pretrained_whisper():
    name = "openai/whisper-tiny"
    time = torch.arange(48_000) / 16_000
    sound = (torch.sin(2_000 * time * (1 + time)) * torch.sin(9 * time)).numpy()
    features = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16_000, return_tensors="pt")
    model = hf.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    generator, (prompt,) = fxkiln.compile_generator(model, batch=1), features["input_features"]
    for options in ({}, {"language": "de", "task": "translate"}):
        assert generator.generate(prompt, **LENGTH, **options) == own_tokens(
            model, prompt, **LENGTH, **options
        )
