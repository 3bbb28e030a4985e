"""What a generator offers, on one small Llama."""

import dataclasses
import io
import json
import threading
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import VOCABULARY, own_tokens, prompts_for, tiny

import fxkiln
from fxkiln._runtime.function import Function
from fxkiln._runtime.generation import language, recipe
from fxkiln._runtime.program import CompiledProgram
from fxkiln._runtime.session import Session
from fxkiln.tools import cli

CONTEXT = 320
PROMPT = [7, 31, 4, 4, 19, 8]


def exactly(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


def words(ids):
    """The end token is special, so text leaves it out."""
    return " ".join(f"w{token}" for token in ids if token != 2)


@pytest.fixture(scope="module")
def model():
    return tiny("llama")


@pytest.fixture(scope="module")
def saved(folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("generator") / "chat.vmfb"
    assert cli.main(["compile", f"hf:{folder}", "-o", str(path), f"--context={CONTEXT}", "--batch=3"]) == 0
    return path


@pytest.fixture
def generator(saved):
    return fxkiln.load_generator(saved, threads=1)


@pytest.fixture
def calls(monkeypatch):
    """The entry point, the shape of the tokens and the past, of each call."""
    made, call = [], Function._call_and_keep

    def recorded(self, leaves):
        made.append(facts := (self.name, leaves[0].shape, leaves[2]))
        again = call(self, leaves)
        return lambda: (made.append(facts), again())

    monkeypatch.setattr(Function, "_call_and_keep", recorded)
    return made


def test_a_batch_gives_each_text_its_own_tokens(generator, model, calls):
    prompts = prompts_for(model, [3, 1, 280, 40, 9])
    options = {"max_new_tokens": 30, "eos_token_id": [11, 23, 35, 47, 59, 71]}
    want = [own_tokens(model, prompt, **options) for prompt in prompts]
    assert len({len(tokens) for tokens in want}) > 2
    assert generator.generate(prompts, **options) == want
    assert {("step_batch", (3, 1)), ("step_batch", (2, 1)), ("read", (1, 256))} <= {c[:2] for c in calls}
    assert [generator.generate(prompt, **options) for prompt in prompts] == want
    assert generator.generate(np.array(prompts[:1]), **options) == want[:1]
    assert generator.generate(torch.tensor(prompts[0]), **options) == want[0]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.2},
        {"suppress_tokens": list(range(40)), "begin_suppress_tokens": list(range(40, 90))},
        {"bad_words_ids": [[a, b] for a in range(VOCABULARY) for b in range(3, 60)] + [[70], [2]]},
        {"forced_eos_token_id": 9},
        {"eos_token_id": list(range(50)), "min_new_tokens": 12},
        {"eos_token_id": list(range(50)), "min_length": 12},
        {"max_new_tokens": None, "max_length": 15},
    ],
    ids=lambda options: "-".join(options),
)
def test_options_act_as_in_transformers(generator, model, options):
    endless = {"max_new_tokens": 40, "eos_token_id": VOCABULARY}
    want = own_tokens(model, PROMPT, **endless | options)
    assert want != own_tokens(model, PROMPT, **endless)
    assert generator.generate(PROMPT, **endless | options) == want


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5},
        {"temperature": 2.0, "top_k": 0},
        {"top_k": 5, "repetition_penalty": 3.0},
        {"temperature": 1.3, "top_k": 30, "top_p": 0.7},
        {"top_k": 0, "min_p": 0.05},
    ],
    ids=lambda options: "-".join(options),
)
def test_sampling_has_transformers_probabilities(generator, model, options):
    scored = {"output_scores": True, "return_dict_in_generate": True, "do_sample": True}
    scores = model.generate(torch.tensor([PROMPT]), max_new_tokens=1, **scored, **options).scores[0][0]
    draws = 1500
    expected = scores.softmax(-1).double().numpy() * draws
    drawn = Counter(generator.generate(PROMPT, max_new_tokens=1, seed=n, **options)[0] for n in range(draws))
    counts = np.array([drawn[token] for token in range(VOCABULARY)])
    assert not counts[expected == 0].any() and counts[expected > 10].all()
    kept = expected > 3
    freedom = kept.sum() - 1
    assert freedom > 1
    assert ((counts - expected)[kept] ** 2 / expected[kept]).sum() < freedom + 4 * (2 * freedom) ** 0.5


def test_a_seed_repeats_a_text_alone_or_in_a_batch(generator):
    options = exactly(20) | {"temperature": 1.2, "seed": 5}
    alone = [generator.generate(prompt, **options) for prompt in (PROMPT, [9, 9])]
    assert generator.generate([PROMPT, [9, 9]], **options) == alone
    assert generator.generate(PROMPT, **options | {"seed": 6}) != alone[0]
    greedy = generator.generate(PROMPT, **exactly(20))
    assert alone[0] != greedy
    for certain in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"temperature": 2, "do_sample": False}):
        assert generator.generate(PROMPT, **exactly(20), **certain) == greedy


def test_text_messages_streams_and_stop_strings(generator, model):
    want = own_tokens(model, PROMPT, **exactly(20))
    assert generator.generate(words(PROMPT), **exactly(20)) == words(want)
    assert list(generator.stream(PROMPT, **exactly(20))) == want
    pieces = list(generator.stream(words(PROMPT), **exactly(20)))
    assert (len(pieces), "".join(pieces)) == (20, words(want))
    chat = [{"role": "system", "content": "w9"}, {"role": "user", "content": "w8 w7"}]
    assert generator.encode(chat) == [3, 9, 4, 8, 7, 5]
    assert generator.generate(chat, **exactly(5)) == words(
        own_tokens(model, [3, 9, 4, 8, 7, 5], **exactly(5))
    )

    stop = words(want[6:8]) + " w"
    assert (
        generator.generate(words(PROMPT), stop_strings=["x", stop], **exactly(20)) == words(want[:8]) + " w"
    )
    assert generator.generate(PROMPT, stop_strings=stop, **exactly(20)) == want[:9]


def test_a_character_is_streamed_only_when_its_bytes_are_whole():
    import tokenizers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    translator = language.Translator(recipe.Language(tokenizer.to_str()))
    speller, seen = language.Speller(translator, ()), []
    for token in translator.encode("aé猫猫")[:-1]:
        speller.add(token)
        seen.append(speller.text)
    assert seen == ["a", "a", "aé", "aé", "aé", "aé猫", "aé猫", "aé猫"]
    assert speller.finish() == "aé猫\ufffd"


def test_a_chat_template_cannot_leave_its_sandbox(generator):
    template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    translator = language.Translator(recipe.Language(generator.tokenizer.to_str(), template))
    with pytest.raises(fxkiln.CallError, match="unsafe"):
        translator.encode_chat([{"role": "user", "content": ""}], {})


def test_a_later_turn_reads_only_its_new_tokens(generator, model, calls):
    first = generator.generate(PROMPT, **exactly(30))
    assert max(past for _, _, past in calls) < 64
    for later, new in ((PROMPT + first + [5, 6, 7], 4), (PROMPT + first[:9] + [50, 51], 2)):
        calls.clear()
        assert generator.generate(later, **exactly(8)) == own_tokens(model, later, **exactly(8))
        assert [shape for _, shape, _ in calls] == [(1, new)] + [(1, 1)] * 7


def test_a_text_that_outgrows_the_context_is_kept(generator, model):
    (prompt,) = prompts_for(model, [CONTEXT - 10])
    want = own_tokens(model, prompt, **exactly(10))
    assert generator.generate(prompt, **exactly(10)) == want
    with pytest.raises(fxkiln.ContextError, match=f"context of {CONTEXT}") as caught:
        generator.generate([prompt, PROMPT], **exactly(11))
    assert caught.value.written == [want, own_tokens(model, PROMPT, **exactly(11))]
    streamed = []
    with pytest.raises(fxkiln.ContextError):
        streamed.extend(generator.stream(prompt, eos_token_id=None, suppress_tokens=[2]))
    assert streamed == want
    with pytest.raises(fxkiln.ContextError, match="does not fit"):
        generator.generate(prompt * 2)


def test_interrupts_abandoned_streams_and_threads_leave_it_usable(generator, monkeypatch):
    prompts = [PROMPT, [9, 8], [*PROMPT, 3], [60]]
    want = [generator.generate(prompt, **exactly(12)) for prompt in prompts]
    streams = [generator.stream(prompt, **exactly(12)) for prompt in prompts]
    assert [list(text) for text in zip(*zip(*streams, strict=True), strict=True)] == want
    next(generator.stream(PROMPT, **exactly(12)))

    def interrupted(*arguments, call=Session.invoke):
        call(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Session, "invoke", interrupted)
        generator.generate([*PROMPT[:3], 1, 1], **exactly(12))
    got = [None] * len(prompts)
    threads = [
        threading.Thread(target=lambda n=n: got.__setitem__(n, generator.generate(prompts[n], **exactly(12))))
        for n in range(len(prompts))
    ]
    for act in (threading.Thread.start, threading.Thread.join):
        list(map(act, threads))
    assert got == want


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        ([1, VOCABULARY], {}, "outside a vocabulary"),
        ([1, -1], {}, "whole numbers"),
        ([1.5], {}, "whole numbers"),
        (b"w1", {}, "not a bytes"),
        ({"role": "user"}, {}, "not a dict"),
        ([[[1]]], {}, "further lists"),
        ("\ud800", {}, "Unicode"),
        ([{"content": "w1"}], {}, "needs a role"),
        ([{"role": "tool", "content": "w1"}], {}, "no tools"),
        (PROMPT, {"temprature": 1}, "unknown option"),
        (PROMPT, {"temperature": -1}, "temperature must be"),
        (PROMPT, {"top_p": float("nan")}, "top_p must be"),
        (PROMPT, {"max_new_tokens": 2.5}, "whole number"),
        (PROMPT, {"stop_strings": [""]}, "none empty"),
        (PROMPT, {"num_beams": 4}, "not supported"),
        (PROMPT, {"language": "en"}, "with an encoder"),
        (PROMPT, {"suppress_tokens": range(VOCABULARY)}, "ban every token"),
    ],
)
def test_bad_calls_are_refused(generator, prompt, options, message):
    with pytest.raises(fxkiln.Error, match=message):
        generator.generate(prompt, **options)


def test_another_checkpoint_and_scores_that_are_not_numbers(saved):
    other = tiny("llama", initializer_range=0.5)
    generator = fxkiln.load_generator(saved, weights=other.state_dict())
    assert generator.generate(PROMPT, **exactly(9)) == own_tokens(other, PROMPT, **exactly(9))
    other.lm_head.weight.data[40, 0] = torch.nan
    with pytest.raises(fxkiln.CallError, match="not finite"):
        fxkiln.load_generator(saved, weights=other.state_dict()).generate(PROMPT)


def test_bad_models_and_options_are_refused(model, tmp_path):
    for source, options, message in [
        (torch.nn.Linear(2, 2), {}, "can generate"),
        (tmp_path, {}, str(tmp_path)),
        (model, {"context": 2}, "context must be"),
        (model, {"precision": "int3"}, "int3"),
        (model, {"tokenizer": "gpt2"}, "tokenizers"),
    ]:
        with pytest.raises(fxkiln.Error, match=message):
            fxkiln.compile_generator(source, **options)
    config = hf.BertConfig(
        hidden_size=8, num_hidden_layers=2, num_attention_heads=1, vocab_size=20, initializer_range=0.5
    )
    with pytest.raises(fxkiln.CaptureError, match=r"other scores|keeps nothing"):
        fxkiln.compile_generator(hf.BertLMHeadModel(config))


def test_a_generator_has_a_format_version(saved, tmp_path):
    program = CompiledProgram.read(saved)
    stored = json.loads(program.manifest.attachments["generator"])
    assert stored["version"] == 1
    (tmp_path / "chat.irpa").write_bytes(saved.with_suffix(".irpa").read_bytes())
    for attachments, message in [
        ({"generator": json.dumps(stored | {"version": 2})}, "format version 2"),
        ({"generator": '{"version": 1}'}, "damaged"),
        ({}, "not a generator"),
    ]:
        manifest = dataclasses.replace(program.manifest, attachments=attachments)
        with (tmp_path / "chat.vmfb").open("wb") as file:
            dataclasses.replace(program, manifest=manifest).write(file)
        with pytest.raises(fxkiln.LoadError, match=message):
            fxkiln.load_generator(tmp_path / "chat.vmfb")


def test_the_command_chats_without_torch(saved, model, command, monkeypatch, run_python):
    first = own_tokens(model, [4, 7, 5], max_new_tokens=4)
    second = own_tokens(model, [4, 7, 5, *first, 4, 8, 5], max_new_tokens=4)
    monkeypatch.setattr("sys.stdin", io.StringIO("w7\r\n\nw8\n/clear\nw7"))
    chat = command("generate", saved, "--max-new-tokens=4").out
    assert chat.splitlines() == [words(first), words(second), words(first)]
    assert "temperature must be" in command("generate", saved, "w7", "--temperature=-1", status=2).err
    assert "only `fxkiln compile`" in command("check", "hf:gpt2", status=2).err
    code = """
        import sys
        from fxkiln.tools import cli
        assert cli.main(sys.argv[1:]) == 0
        assert not {"torch", "transformers", "iree.compiler"} & set(sys.modules)
    """
    assert (
        run_python(code, "generate", saved, "w4 w7 w5", "--raw", "--max-new-tokens=4") == words(first) + "\n"
    )


def test_on_cuda_a_step_is_one_graph_launch(model, cuda):
    import cuda_double

    generator = fxkiln.compile_generator(
        tiny("llama", num_hidden_layers=1), target=cuda, batch=1, precision="int8"
    )
    stream = generator.stream(PROMPT, **exactly(12), temperature=0.8, seed=0)
    for _ in range(4):
        next(stream)
    with cuda_double.counting() as counts:
        assert len(list(stream)) == 8
    assert counts["cuGraphLaunch"] == 8
    assert not {name for name in counts if name.startswith(("cuLaunchKernel", "cuMem"))}
