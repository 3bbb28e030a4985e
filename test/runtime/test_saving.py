"""Saved modules, their weights, and the formats of both."""

import dataclasses
import io
import os
import platform
import subprocess
import sysconfig
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import fxkiln
from fxkiln._base import dtypes
from fxkiln._base.signature import TensorType
from fxkiln._runtime import archive
from fxkiln._runtime.program import CompiledProgram
from fxkiln._runtime.weights import in_memory

IDS = torch.tensor([3, 0, 7])


def rows(model):
    with torch.no_grad():
        return model(IDS, torch.zeros(3, 4))


def test_a_saved_module_runs_without_torch_or_a_compiler(saved, make_lookup, run_python):
    printed = run_python(
        """
        import sys
        for name in ("torch", "torch_mlir", "iree.compiler", "sympy", "fxkiln.passes"):
            sys.modules[name] = None
        import numpy as np, fxkiln
        print(*fxkiln.load(sys.argv[1])(np.array([3, 0, 7]), np.zeros((3, 4), np.float32)).ravel())
        """,
        saved,
    )
    np.testing.assert_allclose(np.array(printed.split(), float), rows(make_lookup()).ravel(), atol=1e-5)


def test_a_saved_module_runs_under_iree_run_module(saved, make_lookup, assert_close):
    program, result = Path(sysconfig.get_path("scripts"), "iree-run-module"), saved.with_name("rows.npy")
    files = [f"--module={saved}", f"--parameters=model={saved.with_suffix('.irpa')}", f"--output=@{result}"]
    subprocess.run(
        [program, *files, "--function=main", "--input=3xi64=3 0 7", "--input=3x4xf32=0"], check=True
    )
    assert_close(np.load(result), rows(make_lookup()))


def test_editing_the_source_tensors_changes_neither_the_module_nor_what_it_saves(
    make_lookup, lookup_compiled, assert_close, tmp_path
):
    model = make_lookup(seed=1)
    want = rows(model)
    module = lookup_compiled.load(weights=model.state_dict())
    for tensor in model.state_dict().values():
        tensor.zero_()
    assert_close(rows(module), want)
    module.save(tmp_path / "again.vmfb")
    again = fxkiln.load(tmp_path / "again.vmfb")
    assert again.get_state() == module.get_state() == {"calls": 2}
    assert_close(rows(again), want)


@pytest.mark.parametrize("form", ["mapping", "safetensors", "irpa"])
def test_another_checkpoint_needs_no_compile(saved, make_lookup, lookup_compiled, assert_close, form):
    model = make_lookup(seed=1)
    weights = model.state_dict()
    if form == "safetensors":
        save_file(weights, weights := saved.with_name("other.safetensors"))
    elif form == "irpa":
        lookup_compiled.load(weights=weights).save(saved.with_name("other.vmfb"))
        weights = saved.with_name("other.irpa")
    assert_close(rows(fxkiln.load(saved, weights=weights)), rows(model))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "project.bias"}, "lack project.bias"),
        (lambda w: {f"my_{k}": v for k, v in w.items()}, "no use for my_"),
        (lambda w: w | {"table.weight": torch.zeros(4, 10)}, r"expected f32\[10, 4\], got f32\[4, 10\]"),
        (lambda w: w | {"table.weight": torch.zeros(10, 4, dtype=torch.int32)}, r"got i32\[10, 4\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(saved, make_lookup, edit, message):
    weights = edit(dict(make_lookup().state_dict()))
    save_file(weights, file := saved.with_name("bad.safetensors"))
    for given_as in (weights, file):
        with pytest.raises(fxkiln.LoadError, match=message):
            fxkiln.load(saved, weights=given_as)


def test_a_dumps_weights_are_streamed_from_their_file(tmp_path, monkeypatch, assert_close):
    dump, x = Path(__file__).parents[2] / "examples" / "mlp_block_exported.txt", torch.randn(32, 64)
    weights = {w.name: torch.randn(w.type.shape) for w in fxkiln.read(dump).signature.weights}
    save_file(weights, file := tmp_path / "weights.safetensors")
    graph = fxkiln.read(dump, weights=file)
    want = graph.reference([x]).outputs
    monkeypatch.setattr(type(graph.weights), "__getitem__", lambda _, name: pytest.fail(f"{name} was loaded"))
    compiled = graph.lower().compile()
    compiled.save(tmp_path / "m.vmfb")
    for module in (compiled.load(), fxkiln.load(tmp_path / "m.vmfb")):
        assert_close(module(x), want)


def test_tied_weights_load_under_either_name_but_must_agree(assert_close):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3, bias=False), torch.nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    compiled, x, w = (
        fxkiln.capture(model, (torch.ones(3),)).lower().compile(),
        torch.ones(3),
        torch.randn(3, 3),
    )
    for weights in ({"0.weight": w}, {"1.weight": w}, {"0.weight": w, "1.weight": w.clone()}):
        assert_close(compiled.load(weights=weights)(x), w @ (w @ x))
    with pytest.raises(fxkiln.LoadError, match="ties"):
        compiled.load(weights={"0.weight": w, "1.weight": w + 1})


def test_weights_without_values_allow_compiling_and_saving_but_not_running(
    lookup_graph, tmp_path, assert_close
):
    module = fxkiln.compile(dataclasses.replace(lookup_graph, weights={}))
    module.save(path := tmp_path / "bare.vmfb")
    assert os.listdir(tmp_path) == ["bare.vmfb"]
    for attempt in (lambda: rows(module), lambda: fxkiln.load(path)):
        with pytest.raises(fxkiln.LoadError, match=r"no values for the weights .*table\.weight"):
            attempt()
    want = lookup_graph.reference([IDS, torch.zeros(3, 4)]).outputs[0]
    assert_close(rows(fxkiln.load(path, weights=lookup_graph.weights)), want)


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".vmfb", lambda data: b"", "not an fxkiln module"),
        (".vmfb", lambda data: data[:-10], "its end is missing"),
        (".vmfb", lambda data: data[10:], "damaged"),
        (".vmfb", lambda data: flip(data, len(data) // 2), "damaged"),
        (".vmfb", lambda data: data[:-12] + b"\x63\0\0\0" + data[-8:], "format version 99"),
        (".irpa", lambda data: b"", "neither"),
        (".irpa", lambda data: data[:-10], "truncated"),
        (".irpa", lambda data: flip(data, 130), "checksum of .* does not match"),
        (".irpa", lambda data: data.replace(b'"fxkiln": 1', b'"fxkiln": 2'), "this version of fxkiln"),
    ],
)
def test_damaged_files_are_refused(saved, suffix, damage, message):
    path = saved.with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(fxkiln.LoadError, match=message):
        fxkiln.load(saved)


def test_missing_or_foreign_weights_are_refused(saved, lookup_compiled, make_lookup):
    saved.with_suffix(".irpa").unlink()
    with pytest.raises(fxkiln.LoadError, match=r"lookup\.irpa: No such file"):
        fxkiln.load(saved)
    lookup_compiled.load(weights=make_lookup(seed=1).state_dict()).save(saved.with_name("other.vmfb"))
    saved.with_name("other.irpa").rename(saved.with_suffix(".irpa"))
    with pytest.raises(fxkiln.LoadError, match="does not hold the weights"):
        fxkiln.load(saved)


def test_a_failed_save_keeps_both_old_files(saved, lookup_compiled, monkeypatch):
    def fail(self, file):
        raise OSError(28, "No space left on device")

    before = {path: path.read_bytes() for path in saved.parent.iterdir()}
    monkeypatch.setattr(CompiledProgram, "write", fail)
    with pytest.raises(fxkiln.Error, match="No space left"):
        lookup_compiled.save(saved)
    assert {path: path.read_bytes() for path in saved.parent.iterdir()} == before


def test_the_module_format_is_version_1_and_round_trips(saved, lookup_graph):
    assert saved.read_bytes()[-12:] == b"\x01\0\0\0fxkiln\r\n"
    program = CompiledProgram.read(saved)
    assert program.manifest.entry_points == {"main": lookup_graph.signature}
    program.write(again := io.BytesIO())
    assert again.getvalue() == saved.read_bytes()


@pytest.mark.parametrize("version", [1])
def test_files_of_every_released_version_still_open(version):
    """The folders hold `Lookup` as that version saved it for cpu:x86-64. Never make them again."""
    path = Path(__file__).with_name("Inputs") / f"format_{version}" / "lookup.vmfb"
    assert [spec.name for spec in CompiledProgram.read(path).manifest.entry_points["main"].inputs] == [
        "ids",
        "total",
    ]
    stored = archive.index(archive.WeightFile.open(path.with_suffix(".irpa")))
    table, matrix, bias = (in_memory(stored[n]) for n in ("table.weight", "project.weight", "project.bias"))
    if platform.machine() != "x86_64":
        pytest.skip("the files were read, but the module holds x86 code")
    module, total = fxkiln.load(path), np.ones((3, 4), np.float32)
    want = table[IDS + 1] @ matrix.T + bias + np.arange(4)
    np.testing.assert_allclose([module(IDS.numpy(), total), total - 1], [want, want], atol=1e-5)
    assert module.get_state() == {"calls": 1}


@given(
    st.dictionaries(
        st.text(st.characters(codec="utf-8"), min_size=1, max_size=9),
        st.builds(
            TensorType,
            st.sampled_from(list(dtypes.NUMPY)),
            st.lists(st.integers(0, 5), max_size=3).map(tuple),
        ),
        min_size=1,
        max_size=4,
    )
)
def test_archives_round_trip_and_iree_reads_them(tmp_path_factory, types):
    contents = {name: np.random.default_rng(0).bytes(dtypes.byte_count(kind)) for name, kind in types.items()}
    path = tmp_path_factory.mktemp("archive") / "w.irpa"
    with path.open("wb") as file:
        archive.write(file, types, lambda name: [contents[name]])

    stored = archive.index(archive.WeightFile.open(path))
    assert {name: entry.type for name, entry in stored.items()} == types
    assert {name: b"".join(entry.chunks()) for name, entry in stored.items()} == contents
    assert all(entry.offset % 64 == 0 and entry.is_intact() for entry in stored.values())
    theirs = rt.ParameterIndex()
    theirs.load(str(path))
    assert {name: bytes(entry.file_view) for name, entry in theirs.items()} == contents
