"""The driver's rules for contexts, devices and memory."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_double import DriverError, call, configured, current_device, fetch, live_bytes, live_graphs
from cuda_double.driver_calls import context_of, download, launch, load_kernel, upload

WORDS = np.arange(32, dtype=np.int32)
COPY = "ld.global.u32 %r1, [%own_x]; st.global.u32 [%own_y], %r1;"


@pytest.fixture(autouse=True)
def two_devices(context):
    with configured(devices=2):
        yield


def test_each_thread_has_its_own_stack_of_contexts():
    with context_of(1), ThreadPoolExecutor(1) as other:
        assert (current_device(), other.submit(current_device).result()) == (1, None)
        with pytest.raises(DriverError, match="INVALID_CONTEXT"):
            other.submit(fetch, "cuMemAlloc", 4).result()
    assert current_device() == 0


def test_a_kernel_a_stream_and_an_event_belong_to_their_context(kernel_of):
    kernel, event, pointers = kernel_of(COPY), fetch("cuEventCreate", 0), [upload(WORDS)] * 2
    with context_of(1):
        stream = fetch("cuStreamCreate", 0)
        with pytest.raises(DriverError, match=r"INVALID_HANDLE.*current context"):
            launch(kernel, pointers)
        with pytest.raises(DriverError, match="INVALID_HANDLE"):
            call("cuEventRecord", event, stream)
    with pytest.raises(DriverError, match=r"INVALID_HANDLE.*stream's context"):
        launch(kernel, pointers, stream=stream)


def test_only_a_copy_reaches_the_memory_of_another_device(kernel_of):
    with context_of(1):
        far = upload(WORDS)
        call("cuStreamSynchronize", None)
    near = upload(np.zeros_like(WORDS))
    call("cuMemcpyAsync", near, far, WORDS.nbytes, None)
    assert np.array_equal(download(near, WORDS), WORDS)
    launch(kernel_of(COPY), [far, near])
    with pytest.raises(DriverError, match="another device's memory"):
        call("cuStreamSynchronize", None)
    with pytest.raises(DriverError, match="ILLEGAL_ADDRESS"):
        fetch("cuMemAlloc", 4)


def test_work_runs_only_when_it_is_awaited():
    pinned = fetch("cuMemHostAlloc", 4, 0)
    call("cuMemsetD32Async", pinned, 7, 1, None)
    assert ctypes.c_int32.from_address(pinned).value == -1
    call("cuStreamSynchronize", None)
    assert ctypes.c_int32.from_address(pinned).value == 7


def test_a_device_fills_up():
    with context_of(1), configured(capacity=live_bytes(1) + 1000):
        first = fetch("cuMemAlloc", 600)
        with pytest.raises(DriverError, match="OUT_OF_MEMORY"):
            fetch("cuMemAlloc", 600)
        call("cuMemFree", first)
        call("cuMemFree", fetch("cuMemAlloc", 1000))


def test_graphs_are_counted_while_they_live():
    graph, before = fetch("cuGraphCreate", 0), live_graphs()
    executable = fetch("cuGraphInstantiate", graph, None, None, 0)
    assert live_graphs() == before + 1
    with context_of(1), pytest.raises(DriverError, match="INVALID_HANDLE"):
        call("cuGraphLaunch", executable, None)
    call("cuGraphExecDestroy", executable)
    assert live_graphs() == before


@pytest.mark.parametrize(("ptx_for", "device"), [("sm_80", "sm_75"), ("sm_90a", "sm_120")])
def test_ptx_for_another_device_is_refused(cuda_as, ptx_for, device):
    cuda_as(device)
    with pytest.raises(DriverError, match="NO_BINARY_FOR_GPU"):
        load_kernel(f".target {ptx_for}\n.entry empty() {{ ret; }}", "empty")


@pytest.mark.parametrize(
    "size", [{"grid": (0, 1)}, {"grid": (1, 65536)}, {"threads": 1025}, {"shared_bytes": 49 << 10}]
)
def test_a_launch_beyond_the_limits_is_refused(kernel_of, size):
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        launch(kernel_of(""), [0, 0], **size)
