"""Finding the driver, and using it from any thread and for any of several GPUs."""

import gc
from concurrent.futures import ThreadPoolExecutor

import cuda_double
import numpy as np
import pytest
import torch
from cuda_tensors import Foreign, read
from torch._subclasses import FakeTensor, FakeTensorMode

import fxkiln
from fxkiln import _stages
from fxkiln._torch.dynamo.backend import _Deferred

X = np.arange(5, dtype=np.float32)


def on_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: (action(), cuda_double.current_device())).result()


def test_any_thread_can_load_call_and_free(lookup_for_cuda, lookup, assert_close):
    ids, total = np.array([3, 0]), np.zeros((2, 4), np.float32)
    modules = [on_another_thread(lookup_for_cuda.load)[0]]
    rows, context = on_another_thread(lambda: modules[0](modules[0].to_device(ids), total.copy()))
    assert_close(on_another_thread(rows.numpy)[0], lookup(ids, total))
    assert on_another_thread(modules[0].get_state) == ({"calls": 1}, None)
    held = cuda_double.live_bytes(), cuda_double.live_graphs()
    on_another_thread(lambda: (modules.clear(), gc.collect()))
    assert cuda_double.live_bytes() < held[0]
    assert context is None


def test_threads_share_modules_and_a_device(add_one):
    modules = [add_one.load(), add_one.load()]

    def work(seed):
        module, x = modules[seed % 2], X + seed
        return all(
            np.array_equal(np.asarray(module(given)), x + 1)
            for _ in range(20)
            for given in (x, module.to_device(x))
        )

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_two_gpus_take_turns_and_the_callers_context_stays(add_one):
    with cuda_double.configured(devices=2):
        cuda_double.call("cuCtxPushCurrent", cuda_double.fetch("cuDevicePrimaryCtxRetain", 0))
        try:
            modules = [add_one.load(device=f"cuda:{index}") for index in (0, 1)]
            assert cuda_double.current_device() == 0
            for index in (0, 1, 0, 1, 1):
                result = modules[index](Foreign(X, index=index))
                assert (result.device, result.numpy().tolist()) == (f"cuda:{index}", (X + 1).tolist())
                assert cuda_double.current_device() == 0
            assert modules[0](result).numpy().tolist() == (X + 2).tolist()
            with pytest.raises(fxkiln.CallError, match="is on cuda:1 and the module on cuda:0"):
                modules[0](Foreign(X, index=1))
            del modules, result
            gc.collect()
        finally:
            cuda_double.fetch("cuCtxPopCurrent")
    assert cuda_double.current_device() is None


def test_the_driver_is_found_by_its_versioned_name_alone(add_one, run_python, tmp_path):
    add_one.save(tmp_path / "m.vmfb")
    code = """
        import os, sys, numpy as np, fxkiln
        os.dup2(1, 2)
        module = fxkiln.load(sys.argv[1])
        kept = module(module.to_device(np.ones(2, "f")))
        print(kept.numpy())
        """
    printed = run_python(code, tmp_path / "m.vmfb", env=cuda_double.environment(only_versioned=True))
    assert printed == "[2. 2.]\n"


@pytest.fixture
def on_second_gpu(monkeypatch):
    """A torch tensor on cuda:1. A CPU build of torch can hold one, though it can compute nothing with it."""
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)
    with cuda_double.configured(devices=2):
        yield torch.from_dlpack(Foreign(X, index=1).__dlpack__())
        gc.collect()


def test_torch_compile_runs_on_the_gpu_of_its_tensors(on_second_gpu):
    graph = torch.fx.Graph()
    x = graph.placeholder("x")
    doubled = graph.call_function(torch.ops.aten.mul.Tensor, (x, 2))
    graph.output((doubled,))
    with FakeTensorMode() as mode:
        for node in (x, doubled):
            node.meta["val"] = FakeTensor(mode, torch.empty(5, device="meta"), on_second_gpu.device)
    (result,) = _Deferred({"fallback": False}, True, torch.fx.GraphModule({}, graph), None)([on_second_gpu])
    assert str(result.device) == "cuda:1"
    assert read(result.data_ptr(), 5, np.float32, index=1).tolist() == (2 * X).tolist()


def test_the_default_device_follows_the_tensors(on_second_gpu):
    assert _stages.place("cuda", None, [3, torch.ones(1), on_second_gpu]) == ("cuda", "cuda:1")
    assert _stages.place("cuda:sm_80", "cuda:0", [on_second_gpu]) == ("cuda:sm_80", "cuda:0")
    assert _stages.place("cpu", None, [on_second_gpu]) == ("cpu", None)
