"""Choosing a device, and running on one whose memory is not the host's."""

import os

import numpy as np
import pytest
import torch

import fxkiln
from fxkiln import _stages
from fxkiln._base import machine
from fxkiln._runtime import discovery, workers
from fxkiln._runtime.program import Requirements

VULKAN_REPORT = """api: 1.3.280
type: discrete_gpu
vendor_id: 0x10de
features: storageBuffer16BitAccess=yes shaderFloat16=no
subgroup: size=32 operations=0x000006ff minSubgroupSize=32
"""


@pytest.fixture
def present(monkeypatch):
    """Pretends that the machine has devices, each described as its driver would describe it."""

    def install(kind, *reports):
        found = [
            discovery.describe(kind, n, {"name": "A GPU", "device_id": n}, r) for n, r in enumerate(reports)
        ]
        monkeypatch.setattr(discovery, "devices", lambda _: found)

    return install


def test_the_device_present_picks_the_default_target(present):
    present("cuda", "\n- gpu-compute-capability: 8.6\n- gpu-warp-size: 32")
    assert _stages.resolve_target("cuda").name == "cuda:sm_86"
    assert _stages.resolve_target("cuda:sm_80").name == "cuda:sm_80"


def test_a_cuda_module_needs_a_device_at_least_as_new(present):
    present("cuda", "- gpu-compute-capability: 7.5", "- gpu-compute-capability: 9.0")
    needs = Requirements("cuda:sm_80", "cuda", "sm_80")
    assert discovery.choose(None, needs).name == "cuda:1"
    with pytest.raises(fxkiln.DeviceError, match=r"lacks compute capability 8\.0\n.*--target cuda:sm_75"):
        discovery.choose("cuda:0", needs)
    with pytest.raises(fxkiln.DeviceError, match="there is no cuda:2; the devices are cuda:0, cuda:1"):
        discovery.choose("cuda:2", needs)


@pytest.mark.parametrize("feature", ["shaderFloat16", "subgroupSize=8"])
def test_a_vulkan_module_needs_its_features(present, feature):
    present("vulkan", VULKAN_REPORT)
    fits = ("storageBuffer16BitAccess", "subgroupSize=32")
    assert discovery.choose(None, Requirements("vulkan:x", "vulkan", "x", fits)).name == "vulkan:0"
    with pytest.raises(fxkiln.DeviceError, match=f"lacks {feature}\n"):
        discovery.choose(None, Requirements("vulkan:x", "vulkan", "x", (fits[0], feature)))


def test_a_missing_driver_is_refused_with_what_to_do(run_python):
    printed = run_python(
        """
        import fxkiln
        from fxkiln._runtime import discovery, program
        try:
            discovery.choose(None, program.Requirements("vulkan", "vulkan", ""))
        except fxkiln.DeviceError as error:
            print(error)
        """,
        env={"VK_DRIVER_FILES": "/nonexistent.json"},
    )
    assert "try: install a Vulkan 1.3 loader and driver" in printed


def test_device_options(saved):
    assert fxkiln.load(saved, device="local-task").device == "cpu"
    with pytest.raises(fxkiln.DeviceError, match=r"the module is for cpu.*, not cuda"):
        fxkiln.load(saved, device="cuda")
    with pytest.raises(fxkiln.UsageError, match="unknown device 'tpu'"):
        fxkiln.load(saved, device="tpu")
    for threads in (0, -1, 10**6, "2"):
        with pytest.raises(fxkiln.UsageError, match="threads must be"):
            fxkiln.load(saved, threads=threads)


def test_the_default_thread_count_follows_affinity_and_quota(monkeypatch):
    files = {
        f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}"
        for n in range(8)
    }
    monkeypatch.setattr(machine, "_read", lambda path: files.get(path, ""))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2, 4, 5})
    assert machine.core_count() == 3
    files["/sys/fs/cgroup/cpu.max"] = "150000 100000\n"
    assert machine.core_count() == 2


def test_workers_keep_to_the_allowed_cpus_and_take_a_core_each(saved, run_python):
    cores = machine.allowed_cores()[:2]
    if len(cores) < 2:
        pytest.skip("there is only one core")
    first, second = map(min, cores)
    run_python(
        f"""
        import os, pathlib, sys, numpy as np, fxkiln
        def placement(allowed, threads):
            os.sched_setaffinity(0, allowed)
            before = set(os.listdir("/proc/self/task"))
            fxkiln.load(sys.argv[1], threads=threads)(np.array([1, 2]), np.zeros((2, 4), "f"))
            new = [pathlib.Path("/proc/self/task", n) for n in set(os.listdir("/proc/self/task")) - before]
            workers = [int(thread.name) for thread in new if "worker" in (thread / "comm").read_text()]
            return sorted(sorted(os.sched_getaffinity(worker)) for worker in workers)
        assert placement([{first}, {second}], 2) == [[{first}], [{second}]]
        assert placement([{second}], 3) == [[{second}]] * 3
        """,
        saved,
    )


@pytest.fixture(scope="module")
def on_vulkan(lookup_graph, vulkan):
    return lookup_graph.lower(vulkan).compile()


def test_the_caller_waits_as_a_batch_thread_and_gets_its_policy_back():
    seen = []

    class Context:
        def invoke(self, *_):
            seen.append(os.sched_getscheduler(0))
            raise RuntimeError

    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the tests run under another scheduling policy")
    with pytest.raises(RuntimeError):
        workers.invoke_and_wait(Context(), None, None, None)
    assert (seen, os.sched_getscheduler(0)) == ([os.SCHED_BATCH], os.SCHED_OTHER)


def test_vulkan_results_updates_and_state_come_back(on_vulkan, make_lookup, assert_close, tmp_path):
    on_vulkan.save(tmp_path / "m.vmfb")
    module, model = fxkiln.load(tmp_path / "m.vmfb"), make_lookup().requires_grad_(False)
    results = []
    for ids in ([3, 0, 7], [1, 1], [8, 2, 4, 0, 5]):
        mine, theirs = torch.ones(4, len(ids)).T, torch.ones(len(ids), 4)
        results.append(((module(torch.tensor(ids), mine), mine), (model(torch.tensor(ids), theirs), theirs)))
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(np.array([1, 9]), np.zeros((2, 4), np.float32))
    for got, want in results:
        assert_close(got, want)
    assert module.get_state() == {"calls": 3}
    module.set_state({"calls": 10})
    module(np.array([1, 2]), np.zeros((2, 4), np.float32))
    assert module.get_state() == {"calls": 11}


def test_vulkan_tensors_stay_on_the_device(on_vulkan, lookup, assert_close):
    module, ids = on_vulkan.load(), np.array([3, 0])
    total = module.to_device(np.zeros((2, 4), np.float32))
    rows = module(ids, total)
    assert (type(rows), rows.device) == (fxkiln.DeviceTensor, module.device)
    module(module.to_device(ids), rows)
    want = lookup(ids, np.zeros((2, 4), np.float32))
    assert_close((total.numpy(), rows.numpy()), (want, 2 * want))
    with pytest.raises(fxkiln.CallError, match="cannot be written"):
        lookup(ids, total)


def test_vulkan_after_fork_raises(on_vulkan, run_python, tmp_path):
    on_vulkan.save(tmp_path / "m.vmfb")
    printed = run_python(
        """
        import os, sys, numpy as np, fxkiln
        module = fxkiln.load(sys.argv[1])
        if os.fork() == 0:
            arguments = np.array([1, 2]), np.zeros((2, 4), "f")
            for action in (lambda: module(*arguments), lambda: fxkiln.load(sys.argv[1])):
                try:
                    action()
                except fxkiln.DeviceError as error:
                    print(error, flush=True)
            os._exit(0)
        os.wait()
        """,
        tmp_path / "m.vmfb",
    )
    assert printed.count("before this process was forked") == 2
