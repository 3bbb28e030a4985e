"""Every form of checkpoint gives the same result, or an error that names the cause."""

import json
import struct
import warnings
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

import fxkiln
from fxkiln._runtime.checkpoint_names import matched

DUMP = Path(__file__).parents[2] / "examples" / "mlp_block_exported.txt"


def plain(weights, folder, name="weights.safetensors"):
    save_file(weights, folder / name)
    return folder / name


def pickled(held, folder, name="model.pt", **options):
    torch.save(held, folder / name, **options)
    return folder / name


def shards(weights, folder, save=plain, stem="model", suffix="safetensors"):
    homes = {key: f"{stem}-{n % 2 + 1:05}-of-00002.{suffix}" for n, key in enumerate(weights)}
    for name in set(homes.values()):
        save({key: value for key, value in weights.items() if homes[key] == name}, folder, name)
    return homes


def indexed(weights, folder, save=plain, stem="model", suffix="safetensors"):
    index = folder / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": shards(weights, folder, save, stem, suffix)}))
    return index


def prefixed(weights, prefix):
    return {prefix + key: value for key, value in weights.items()}


def as_type(weights, dtype):
    return {key: value.to(dtype) if value.is_floating_point() else value for key, value in weights.items()}


FORMS = {
    "folder": (
        lambda w, f: pickled({}, f, "training_args.bin") and plain(w, f, "model.safetensors").parent,
        "",
    ),
    "folder with one file": (lambda w, f: str(plain(w, f).parent), ""),
    "index": (indexed, ""),
    "folder with an index": (lambda w, f: indexed(w, f).parent, ""),
    "shards without an index": (lambda w, f: shards(w, f) and f, ""),
    "a list of shards": (lambda w, f: [f / name for name in set(shards(w, f).values())], ""),
    "pickled shards": (lambda w, f: indexed(w, f, pickled, "pytorch_model", "bin").parent, ""),
    "pt": (pickled, ""),
    "old bin": (lambda w, f: pickled(w, f, "w.bin", _use_new_zipfile_serialization=False), ""),
    "training run": (
        lambda w, f: pickled({"epoch": 3, "loss": torch.ones(()), "model": w, "optim": {"state": {}}}, f),
        "",
    ),
    "module.": (lambda w, f: plain(prefixed(w, "module."), f), "is taken as"),
    "_orig_mod.": (lambda w, f: prefixed(w, "module._orig_mod."), "is taken as"),
    "bf16": (lambda w, f: plain(as_type(w, torch.bfloat16), f), "convert"),
    "f64": (lambda w, f: pickled(as_type(w, torch.float64), f), "convert"),
}


@pytest.fixture
def weights(make_lookup):
    return as_type(as_type(make_lookup(seed=1).state_dict(), torch.bfloat16), torch.float32)


def rows(module):
    return module(torch.tensor([0, 4, 8]), torch.zeros(3, 4))


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_plain_result(form, weights, lookup_compiled, tmp_path):
    make, note = FORMS[form]
    with warnings.catch_warnings(record=True, action="always") as notes:
        module = lookup_compiled.load(weights=make(weights, tmp_path), threads=1)
    assert [note in str(each.message) for each in notes] == [True] * bool(note)
    assert torch.equal(rows(module), rows(lookup_compiled.load(weights=weights, threads=1)))


@pytest.mark.parametrize("form", ["index", "pt", "module.", "bf16"])
def test_a_dump_takes_the_same_forms(form, tmp_path):
    types = fxkiln.read(DUMP).signature.weights
    weights = {w.name: torch.randn(w.type.shape).bfloat16().float() for w in types}
    make, note = FORMS[form]
    graph = fxkiln.read(DUMP, weights=make(weights, tmp_path))
    assert graph.signature.weights == types
    assert all(torch.equal(graph.weights[name], value) for name, value in weights.items())
    assert [note in each for each in graph.notes] == [True] * bool(note)


def test_the_option_may_be_repeated(weights, lookup_compiled, command, tmp_path):
    lookup_compiled.save("m.vmfb")
    call = ("run", "m.vmfb", "--input=2xi64=1 5", "--input=2x4xf32=0")
    parts = [f"--weights={name}" for name in set(shards(prefixed(weights, "module."), tmp_path).values())]
    outcome = command(*call, *parts)
    assert outcome.out == command(*call, f"--weights={plain(weights, tmp_path)}").out != command(*call).out
    assert outcome.err.startswith("fxkiln: note: the given weights are named differently")


def test_a_name_on_the_hub(weights, lookup_compiled, tmp_path, monkeypatch):
    def download(name, file):
        if name != "someone/lookup" or not (tmp_path / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(tmp_path / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    indexed(weights, tmp_path)
    want = rows(lookup_compiled.load(weights=weights))
    for name in ("someone/lookup", "hf:someone/lookup"):
        assert torch.equal(rows(lookup_compiled.load(weights=name)), want)
    for name, message in (
        ("someone/else", "the hub does not give it"),
        ("lost/w.safetensors", "cannot read"),
    ):
        with pytest.raises(fxkiln.LoadError, match=message):
            lookup_compiled.load(weights=name)


def test_a_counter_may_be_left_out(weights, lookup_compiled):
    with pytest.warns(UserWarning, match="lack calls"):
        module = lookup_compiled.load(weights={k: v for k, v in weights.items() if k != "calls"})
    assert torch.equal(rows(module), rows(lookup_compiled.load(weights=weights)))


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


def written(folder, data, name="model.safetensors"):
    (folder / name).write_bytes(data)
    return folder / name


def without_a_shard(weights, folder):
    (folder / shards(weights, folder)["calls"]).unlink()
    return folder


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda w, f: written(f, b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n").parent,
            "LFS",
        ),
        (lambda w, f: written(f, b"GGUF" + struct.pack("<IQQ", 3, 0, 0), "m.gguf"), "GGUF"),
        (lambda w, f: f, "no file of weights"),
        (
            lambda w, f: plain(w, f, "a.safetensors") and plain(w, f, "b.safetensors").parent,
            "several checkpoints",
        ),
        (without_a_shard, "1 of the 2 shards"),
        (lambda w, f: written(f, b'{"weight_map": {"a": "../x"}}', "i.json"), "not an index"),
        (lambda w, f: [w, w | {"calls": torch.tensor(5)}], "calls is in two"),
        (lambda w, f: prefixed(w, "model.") | prefixed(w, "ema."), "several ways"),
        (lambda w, f: pickled({"model": w, "ema": w}, f), "several state dicts"),
        (lambda w, f: pickled({"model": Touches()}, f), "would run code"),
        (lambda w, f: pickled([1], f), "no state dict"),
        (lambda w, f: written(f, pickled(w, f).read_bytes()[:300], "cut.pt"), "damaged"),
        (
            lambda w, f: w | {"project.bias": torch.full((4,), 1e300, dtype=torch.float64)},
            "too large for f32",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:the given")
def test_what_is_unclear_is_refused(make, message, weights, lookup_compiled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(fxkiln.LoadError, match=message):
        lookup_compiled.load(weights=make(weights, tmp_path))
    assert not Path("touched").exists()


def test_a_body_is_found_with_or_without_its_head():
    body, tied = ["wte.weight", "h.0.LayerNorm.gamma"], ["body.wte.weight", "head.weight"]
    homes, _ = matched(body, [tied, ["body.h.0.LayerNorm.weight"]])
    assert homes == {"body.wte.weight": body[0], "body.h.0.LayerNorm.weight": body[1]}
    homes, _ = matched(["body.wte.weight", "head.weight"], [["wte.weight"]])
    assert homes == {"wte.weight": "body.wte.weight"}
    assert matched(["a.weight", "weight"], [["weight"], ["bias"]]) == ({}, None)
