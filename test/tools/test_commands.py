"""`fxkiln compile`, `run`, `check`, `inspect` and `devices`."""

import argparse
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save_file

import fxkiln
from fxkiln._base.signature import Input, Signature, TensorType, Tree
from fxkiln._runtime.function import Function
from fxkiln.tools import cli, sources, terminal, values
from fxkiln.tools.commands import run


@pytest.fixture(scope="module")
def scale(factories, tmp_path_factory):
    path = tmp_path_factory.mktemp("scale") / "scale.vmfb"
    assert cli.main(["compile", f"{factories}:scale", "-o", str(path)]) == 0
    return path


def test_run_prints_results_and_updates(command, scale):
    printed = command("run", scale, "--input=2x3xf32=[1 1 1][2 2 2.5]", "--input=4").out
    assert printed.splitlines() == [
        "result[0]: 2x3xf32=[1 2 3][2 4 7.5]",
        "result[1]: 2x3xbool=[0 0 0][1 1 1]",
        "updated count: i64=5",
    ]


def test_run_reads_and_writes_files(command, scale):
    x = np.arange(12, dtype=np.float32).reshape(4, 3)
    np.save("x.npy", x)
    np.savez("all.npz", count=np.array(1), x=x)
    x.tofile("x.bin")
    save_file({"factor": torch.full((3,), 10.0)}, "other.safetensors")
    for inputs in (["@x.npy", "i64=1"], ["count=1", "4x3xf32=@x.bin"], ["@all.npz"]):
        options = [f"--input={word}" for word in inputs]
        assert command("run", scale, *options, "--output=@y.npy", "--output=", "--output=-").out.endswith(
            "i64=2\n"
        )
        np.testing.assert_array_equal(np.load("y.npy"), x * [1, 2, 3])
    command("run", scale, "--input=@all.npz", "--weights=other.safetensors", "--output=+y.npy")
    with open("y.npy", "rb") as file:
        assert [np.load(file)[0, 1] for _ in range(2)] == [2, 10]


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "f8", "u1", "i8", "?"]), arrays.array_shapes(min_dims=0, max_side=3)
    )
)
def test_what_run_prints_can_be_read_back(array):
    signature = Signature((Input("x", "tensor", TensorType("f32", ())),), (), Tree(), Tree())
    np.testing.assert_array_equal(
        values.given_inputs([run._spell(array)], signature)["x"], array, strict=True
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "no values for the inputs x (f32["),
        (["--input=2x4xf32=1", "--input=0"], "x: expected f32["),
        (["--input=2x3xf32=1 2"], "needs one value or 6"),
        (["--input=2x3xf32=1", "--input=i64=1.5"], "takes whole numbers"),
        (["--input=2x3xf32=1", "--input=0", "--input=0"], "too many inputs"),
        (["--input=banana"], "cannot read the input 'banana'"),
        (["--input=@absent.npy"], "cannot read absent.npy"),
        (["--input=@objects.npy"], "not a .npy file of numbers"),
        (["--random-inputs", "--size=depth=3"], "depth is not one of the dynamic sizes"),
        (["--random-inputs", "--output=y.npy"], "write @y.npy"),
        (["--random-inputs", "--output=@y.npy", "--output=@absent/z.npy"], "cannot write absent/z.npy"),
        (["--random-inputs", "--function=other"], "no entry point 'other'"),
        (["--iree-opt-level=O2"], "unrecognized arguments"),
    ],
)
def test_run_refuses_bad_input(command, scale, options, message):
    np.save("objects.npy", np.array([{}]))
    assert message in command("run", scale, *options, status=2).err
    assert os.listdir() == ["objects.npy"]


def test_run_makes_up_inputs_and_weights_without_torch(command, examples, run_python):
    assert "no values for" in command("compile", examples / "mlp_block_exported.txt", "-o", "m.vmfb").err
    assert "no values for" in command("run", "m.vmfb", status=2).err
    run_python("""
        import sys
        sys.modules["torch"] = sys.modules["iree.compiler"] = None
        from fxkiln.tools.cli import main
        sys.exit(main(["run", "m.vmfb", "--random-inputs", "--output=@y.npy"]) or main(["inspect", "m.vmfb"]))
    """)
    assert 0.1 < np.load("y.npy").std() < 10


@pytest.mark.parametrize("kind", ["empty", "binary", "truncated", "unknown", "absent"])
def test_a_bad_source_gets_one_message_and_keeps_the_old_output(command, examples, kind):
    dump = (examples / "mlp_block.txt").read_bytes()
    contents = {"empty": b"", "binary": bytes(range(256)), "truncated": dump[:900], "unknown": b"Dear all,\n"}
    if kind in contents:
        Path("bad.txt").write_bytes(contents[kind])
    Path("old.vmfb").write_text("old")
    before = os.listdir()
    for output in ("old.vmfb", "new.vmfb"):
        outcome = command("compile", "bad.txt", "-o", output, status=2)
        assert outcome.err.startswith("fxkiln: error: bad.txt:")
        assert (outcome.err.count("fxkiln:"), outcome.out) == (1, "")
    assert (os.listdir(), Path("old.vmfb").read_text()) == (before, "old")
    assert "Traceback" in command("compile", "bad.txt", "-o", "new.vmfb", "--debug", status=2).err


def test_compile_refuses_outputs_that_would_lose_data(command, examples):
    Path("dump.txt").write_text(text := (examples / "mlp_block.txt").read_text())
    assert "would destroy an input" in command("compile", "dump.txt", "-o", "./dump.txt", status=2).err
    assert "no directory" in command("compile", "dump.txt", "-o", "absent/m.vmfb", status=2).err
    assert "-o model.vmfb" in command("compile", "dump.txt", status=2).err
    assert Path("dump.txt").read_text() == text


def test_an_unsupported_op_is_a_compiler_failure(command, factories):
    assert "linalg_eig" in command("compile", f"{factories}:unsupported", "-o", "m.vmfb", status=3).err
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("graph", "torch.ops.aten.mul"),
        ("torch", "torch.aten.mul"),
        ("stream", "stream.executable"),
        ("vm", "vm.module"),
    ],
)
def test_compile_to_writes_text(command, factories, stage, expected):
    assert expected in command("compile", f"{factories}:scale", "--compile-to", stage).out


def test_compile_to_a_pass(command, factories):
    listing = command("compile", f"{factories}:scale", "--compile-to=nowhere", status=2).err
    first = listing.partition("the passes are ")[2].partition(",")[0]
    command("compile", f"{factories}:scale", f"--compile-to={first}", "-o", "early.mlir")
    assert "stream.executable" not in Path("early.mlir").read_text()


@pytest.mark.parametrize(
    ("flags", "target"),
    [
        ("", "cpu"),
        ("--iree-hal-target-device=cuda --iree-cuda-target=sm_80", "cuda:sm_80"),
        ("--iree-hal-target-backends vulkan-spirv --iree-vulkan-target llvmpipe", "vulkan:llvmpipe"),
        ("--iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu", "cpu"),
        ("--iree-llvmcpu-target-cpu=host", "cpu"),
        ("--target=cpu --iree-llvmcpu-target-cpu=x86-64-v3", "cpu:x86-64-v3"),
        ("--target=cpu --iree-hal-target-device=cuda", None),
        ("--target=cuda:sm_80 --iree-cuda-target=sm_86", None),
        ("--iree-hal-target-device=hip", None),
    ],
)
def test_irees_spelling_of_targets(flags, target):
    sources.add_target(parser := argparse.ArgumentParser())
    if target is None:
        with pytest.raises(fxkiln.UsageError):
            sources.target(parser.parse_args(flags.split()))
    else:
        assert sources.target(parser.parse_args(flags.split())) == target


def test_fxkiln_compile_passes_other_flags_on(command, factories):
    flags = ["--iree-llvmcpu-target-cpu=x86-64-v3", "--iree-hal-dump-executable-sources-to=dumped"]
    command(f"{factories}:scale", "-o", "m.vmfb", *flags, program=cli.compile_main)
    assert os.listdir("dumped")
    assert command("inspect", "m.vmfb", "--json").json["target"] == "cpu:x86-64-v3"


def test_check_passes_on_the_example_and_on_a_saved_program(command, examples):
    assert "PASS" in command("check", examples / "mlp_block.txt", "--calls=2").out
    torch.export.save(torch.export.export(torch.nn.Linear(3, 2), (torch.ones(3),)), "m.pt2")
    report = command("check", "m.pt2", "--json", "--input=3xf32=1 2 3").json
    assert (report["ok"], [each["name"] for each in report["comparisons"]]) == (True, ["output 0"])


def test_check_fails_when_a_step_changes_nothing(command, factories, monkeypatch):
    assert command("check", f"{factories}:step", "--json").json["ok"]
    call = Function.__call__
    monkeypatch.setattr(Function, "__call__", lambda self, w, x: call(self, w.clone(), x))
    printed = command("check", f"{factories}:step", status=1).out
    assert printed.startswith("update of w: error 1 exceeds")
    assert "FAIL" in printed


def test_inspect_agrees_on_a_source_and_its_module(command, factories, scale):
    of_source, of_module = (command("inspect", name, "--json").json for name in (f"{factories}:scale", scale))
    for key in ("entry_points", "weights", "target", "dispatches", "bytes_moved"):
        assert of_source[key] == of_module[key]
    assert of_module["dispatches"] > 0
    lines = [" ".join(line.split()) for line in command("inspect", scale, "--all").out.splitlines()]
    assert {"count i64[] updated in place", "factor f32[3]"} <= set(lines)


def test_inspect_lists_the_graphs_of_a_file(command, examples):
    Path("two.txt").write_text(
        "\n".join((examples / f"mlp_block{n}.txt").read_text() for n in ("", "_exported"))
    )
    assert [graph["index"] for graph in command("inspect", "two.txt", "--json").json["graphs"]] == [0, 1]
    assert command("inspect", "two.txt", "--select=1", "--json").json["missing_weights"]


def test_devices_lists_the_cpu_and_explains_what_is_absent(command):
    listed = command("devices", "--json").json
    assert listed["devices"][0]["name"] == "cpu"
    assert {d["name"].partition(":")[0] for d in listed["devices"]} | set(listed["unavailable"]) == {
        "cpu",
        "cuda",
        "vulkan",
    }
    assert command("devices").out.splitlines()[1].startswith("cpu")


def test_progress_is_drawn_on_a_terminal_and_erased():
    script = (
        "import sys\nfrom fxkiln._base import progress\nfrom fxkiln.tools import terminal\n"
        "with terminal.progress():\n progress.announce('lower', 'fuse')\n sys.stdin.read()"
    )
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stderr=theirs, env=environment
    ):
        os.close(theirs)
        shown = b""
        while b"s] lower: fuse" not in shown:
            shown += os.read(ours, 4096)
    assert os.read(ours, 4096).endswith(b"\r\x1b[K")
    os.close(ours)


def test_names_cannot_send_commands_to_a_terminal():
    assert terminal.printable("a\x1b[2Jb\n") == "a\\x1b[2Jb\n"
