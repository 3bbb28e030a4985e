"""The ways in which IREE's own runtime crashes or gives garbage. Those that could crash run in a child."""

import dataclasses
import platform
import resource
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fxkiln
from fxkiln._base import machine
from fxkiln._runtime.program import CompiledProgram

PRELUDE = """
import os, sys, threading, time
import numpy as np, fxkiln
from fxkiln._base import machine
module = fxkiln.load(sys.argv[1], threads=2)
def call(ids=(1, 2), rows=None):
    return module(np.array(ids), np.zeros((rows or len(ids), 4), np.float32))
def calls():
    return int(module.get_state()["calls"])
def refusal(action, *args):
    try:
        action(*args)
    except fxkiln.Error as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("not refused")
def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20
"""


@pytest.fixture
def child(saved, run_python):
    return lambda code, path=saved: run_python(PRELUDE + textwrap.dedent(code), path)


def test_sizes_that_disagree_or_leave_their_range(child):
    printed = child("""
        print(refusal(call, [1] * 60, 2))
        print(refusal(call, [1] * 65))
        assert calls() == 0
    """)
    assert "CallError: total.shape[0] is 2 but must be" in printed
    assert "must be at most 64" in printed


def test_an_index_out_of_range_changes_nothing(child):
    # The graph adds 1 to each id, so 9 is out of range only inside it.
    printed = child("""
        good = call()
        for bad in (9, -2, 2**40, -2**62):
            total = np.ones((2, 4), np.float32)
            print(refusal(module, np.array([1, bad]), total))
            assert (total == 1).all() and calls() == 1
        assert (call() == good).all() and calls() == 2
    """)
    assert printed.count("CallError") == printed.count("out of range") == 4


def test_every_kind_of_index_is_guarded_on_both_sides(child, tmp_path):
    kinds = {
        "embedding": lambda x, i: torch.nn.functional.embedding(i, x),
        "index": lambda x, i: x[i],
        "index_select": lambda x, i: x.index_select(1, i),
        "gather": lambda x, i: x.gather(0, i[None]),
        "scatter": lambda x, i: x.scatter(0, i[None], 5.0),
        "scatter_add": lambda x, i: x.scatter_add_(1, i[None], torch.ones(1, 2)),
        "index_put": lambda x, i: x.index_put_((i,), torch.tensor(5.0)),
        "index_add": lambda x, i: x.index_add_(0, i, torch.ones(2, 6)),
        "into_matmul": lambda x, i: x[i] @ x,
    }
    example = torch.ones(6, 6), torch.tensor([0, 5])
    graphs = {name: fxkiln.capture(function, example) for name, function in kinds.items()}
    fxkiln.compile(graphs).save(path := tmp_path / "indices.vmfb")
    printed = child(
        """
        for name in module.entry_points:
            x = np.ones((6, 6), np.float32)
            for bad in (6, -7, 2**32 + 1, 2**62, -2**63):
                print(refusal(module[name], x, np.array([0, bad])))
                assert (x == 1).all(), name
            assert module[name](x, np.array([0, 5])).max() >= 1
        """,
        path,
    )
    assert printed.count("CallError") == printed.count("out of range") == 5 * len(kinds)


def test_a_uint8_result_keeps_its_sign():
    result = fxkiln.compile(lambda x: x.to(torch.uint8), (torch.zeros(2),))(np.array([200, 3], np.float32))
    assert (result.dtype, result.tolist()) == (np.uint8, [200, 3])


def test_a_module_for_another_cpu_is_refused_at_load(saved):
    absent = machine.missing_features(["xop", "avx512fp16", "sme", "sve2"])
    if not absent:
        pytest.skip(f"this {platform.machine()} has every feature that the test knows")
    program = CompiledProgram.read(saved)
    needs = dataclasses.replace(program.manifest.requirements, features=tuple(absent))
    with saved.open("wb") as file:
        CompiledProgram(program.code, dataclasses.replace(program.manifest, requirements=needs)).write(file)
    with pytest.raises(fxkiln.DeviceError, match=f"lacks {absent[0]}.*\n.*--target cpu"):
        fxkiln.load(saved)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names CPUs that an x86 machine is not")
@pytest.mark.parametrize(("cpu", "lack"), [("bdver4", "xop|fma4"), ("aarch64", "aarch64 instruction set")])
def test_a_module_records_what_it_needs_of_a_cpu(cpu, lack):
    if not machine.missing_features(["xop"]):
        pytest.skip("this CPU has XOP")
    with pytest.raises(fxkiln.DeviceError, match=f"lacks .*({lack})"):
        fxkiln.compile(lambda x: x + 1, (torch.zeros(2),), target=f"cpu:{cpu}")


def test_files_overwritten_in_place_do_not_disturb_a_loaded_module(child):
    child("""
        before = call()
        for path in (sys.argv[1], sys.argv[1].replace(".vmfb", ".irpa")):
            open(path, "wb").close()
        assert (call() == before).all()
    """)


def test_a_mapped_weight_file_may_be_replaced_but_is_refused_once_overwritten(child, tmp_path):
    table = torch.nn.Embedding(5000, 1024)
    fxkiln.compile(table, (torch.tensor([1, 2]),)).save(path := tmp_path / "table.vmfb")
    printed = child(
        """
        ids = np.array([7, 4999])
        before = module(ids)
        module.save(sys.argv[1])
        assert (module(ids) == before).all()
        module = fxkiln.load(sys.argv[1])
        open(sys.argv[1].replace(".vmfb", ".irpa"), "wb").close()
        print(refusal(module, ids))
        """,
        path,
    )
    assert "table.irpa was overwritten" in printed


def test_weights_that_are_not_aligned_in_their_file_are_held_once(child, tmp_path):
    table = torch.nn.Embedding(16000, 1024)
    fxkiln.compile(table, (torch.tensor([1, 2]),)).save(path := tmp_path / "table.vmfb")
    save_file({"weight": -table.weight.detach()}, other := tmp_path / "table.safetensors")
    assert (other.stat().st_size - table.weight.nbytes) % 64
    child(
        """
        ids, before = np.array([7, 15999]), machine.peak_resident_bytes()
        negated = fxkiln.load(sys.argv[1], weights=sys.argv[1].replace(".vmfb", ".safetensors"))
        assert (negated(ids) == -module(ids)).all()
        assert machine.peak_resident_bytes() - before < 1.3 * 16000 * 1024 * 4
        """,
        path,
    )


def test_threads_lose_no_updates(child):
    child("""
        expected = {n: call([n] * (n + 2)) for n in range(4)}
        wrong = []
        def work(n):
            wrong.extend(n for _ in range(1000) if not (call([n] * (n + 2)) == expected[n]).all())
        threads = [threading.Thread(target=work, args=(n,)) for n in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert not wrong and calls() == 4004
    """)


def test_a_forked_child_can_call_and_load_and_keeps_its_own_state(child):
    child("""
        before = call()
        if (pid := os.fork()) == 0:
            assert (call() == before).all() and calls() == 2
            module = fxkiln.load(sys.argv[1], threads=2)
            assert (call() == before).all()
            sys.exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
        assert (call() == before).all() and calls() == 2
    """)


def test_a_fork_during_a_call_works_or_raises(child):
    child("""
        def work():
            while True:
                call()
        threading.Thread(target=work, daemon=True).start()
        for _ in range(10):
            time.sleep(0.002)
            if (pid := os.fork()) == 0:
                try:
                    call()
                except fxkiln.DeviceError:
                    pass
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    """)


def test_daemon_threads_may_still_be_calling_at_exit(child):
    printed = child("""
        def work():
            while True:
                call([1] * 64)
        for _ in range(3):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.1)
        print(calls() > 0)
    """)
    assert printed == "True\n"


def test_random_operations_differ_between_loads_unless_seeded():
    compiled = fxkiln.capture(lambda x: torch.rand_like(x), (torch.zeros(64),)).lower().compile()

    def draws(**options):
        module = compiled.load(**options)
        return [tuple(module(torch.zeros(64)).tolist()) for _ in range(2)]

    assert len({*draws(), *draws()}) == 4
    assert draws(seed=5) == draws(seed=5) != draws(seed=6)
    torch.manual_seed(0)
    first = draws()
    torch.manual_seed(0)
    assert draws() == first


def test_contiguous_inputs_are_used_in_place_at_any_alignment(tmp_path, child):
    fxkiln.compile(lambda x: x.sum(), (torch.zeros(1 << 24),)).save(path := tmp_path / "sum.vmfb")
    child(
        """
        x = np.ones((1 << 24) + 1, np.float32)
        before = machine.peak_resident_bytes()
        assert module(x[1:]) == module(x[:-1]) == 1 << 24
        assert machine.peak_resident_bytes() - before < x.nbytes / 4
        """,
        path,
    )


def test_memory_is_flat_over_large_results_of_changing_sizes():
    rows = torch.export.Dim("rows")
    module = fxkiln.compile(lambda x: x + 1, (torch.zeros(8, 1024),), dynamic_shapes=({0: rows},), threads=2)
    x, resident = torch.ones(1024, 1024), []
    for _ in range(3):
        for count in range(32, 1024, 3):
            assert module(x[:count])[-1, -1] == module(x[:count].numpy())[-1, -1] == 2
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize())
    assert resident[-1] - resident[0] < 4 * x.nbytes


@pytest.mark.slow
def test_memory_is_flat_over_many_calls_and_loads(child):
    child("""
        def usage():
            return resident_megabytes(), *(len(os.listdir(f"/proc/self/{n}")) for n in ("fd", "task"))
        def growth(action, count):
            for n in range(count // 10):
                action(n)
            before = usage()
            for n in range(count):
                action(n)
            after = usage()
            assert all(b <= a + slack for a, b, slack in zip(before, after, (2, 0, 0))), (before, after)
        growth(lambda n: call([1] * (2 + n % 5)), 100_000)
        growth(lambda n: refusal(call, [1, 99]), 2_000)
        growth(lambda n: fxkiln.load(sys.argv[1], threads=2)(np.array([1, 2]), np.zeros((2, 4), "f")), 200)
    """)
