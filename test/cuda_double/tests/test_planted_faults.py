"""Each kind of fault in a kernel is caught, and the nearest correct kernel is not."""

import contextlib

import numpy as np
import pytest
from cuda_double import DriverError, configured
from cuda_double.driver_calls import download, launch, upload

REVERSE = """
    st.shared.u32 [%slot], %thread;
    {barrier}
    mad.lo.s32 %r1, %thread, -4, tile;
    ld.shared.u32 %r2, [%r1+252];
    st.global.u32 [%own_y], %r2;
"""
COPY = """
    cp.async.ca.shared.global [%slot], [%own_x], 4;
    cp.async.commit_group;
    cp.async.wait_group {unfinished};
    ld.shared.u32 %r1, [%slot];
    st.global.u32 [%own_y], %r1;
"""
OWN_WORD_OF_BLOCK = "mad.wide.u32 %d1, %block, 4, %y; add.u32 %r1, %block, 1;"

FAULTS = {
    "past the end": ("ld.global.u32 %r1, [%own_x+132]; st.global.u32 [%own_y], %r1;", "out of bounds"),
    "before the start": ("st.global.u32 [%own_y+-4], %thread;", "out of bounds"),
    "past shared memory": ("st.shared.u32 [%slot+4000], %thread;", "out of bounds"),
    "misaligned": ("ld.global.v2.u32 {%r1, %r2}, [%own_x];", "misaligned"),
    "unawaited copy": (COPY.format(unfinished=1), "before its cp.async was awaited"),
    "divergent barrier": (
        "setp.lt.u32 %p1, %thread, 5; @%p1 bra other; bar.sync 0; ret; other: bar.sync 0;",
        "wait at different instructions",
    ),
    "barrier that never fills": ("bar.sync 1, 64;", "deadlock"),
    "unknown instruction": ("vote.sync.all.pred %p1, %p2, -1;", "not implemented: vote"),
    "unknown modifier": ("add.rz.f32 %r1, %r2, %r3;", r"not implemented with \.rz"),
    "narrow register": ("add.u64 %r1, %d1, %d2;", "too narrow"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named(run, name):
    body, message = FAULTS[name]
    with pytest.raises(DriverError, match=message):
        run(body)


def test_an_awaited_copy_arrives(run):
    assert run(COPY.format(unfinished=0))[:32].tolist() == [*range(32)]


def test_threads_race_in_shared_memory_without_a_barrier(run):
    assert run(REVERSE.format(barrier="bar.sync 0;"), threads=64).tolist() == [*range(63, -1, -1)]
    with pytest.raises(DriverError, match="race: another thread"):
        run(REVERSE.format(barrier=""), threads=64)


def test_halves_of_a_shared_word_race_only_with_a_read_of_the_whole(run):
    halves = """
        mad.lo.u32 %r1, %thread, 2, tile;
        st.shared.u16 [%r1], %thread;
        ld.shared.u16 %h1, [%r1];
        {barrier}
        ld.shared.u32 %r2, [tile];
        st.global.u32 [%own_y], %r2;
    """
    assert run(halves.format(barrier="bar.sync 0;"))[0] == 0x10000
    with pytest.raises(DriverError, match="race: another thread wrote"):
        run(halves.format(barrier=""))


RACES = {
    "two writes": "add.u32 %r1, %block, 1; st.global.u32 [%y], %r1;",
    "a write that restores the old value": "st.global.u32 [%y], %block;",
    "an early write that changes nothing": "xor.b32 %r1, %block, 1; st.global.u32 [%y], %r1;",
    "reading the next block's": OWN_WORD_OF_BLOCK + "ld.global.u32 %r2, [%d1+4]; st.global.u32 [%d1], %r1;",
    "reading the last block's": OWN_WORD_OF_BLOCK + "ld.global.u32 %r2, [%d1]; st.global.u32 [%d1+4], %r1;",
    "a byte inside a word": OWN_WORD_OF_BLOCK + "st.global.u32 [%d1], -1; st.global.u8 [%d1+7], %r1;",
    "a counter without atomics": "ld.global.u32 %r1, [%y]; add.u32 %r1, %r1, 1; st.global.u32 [%y], %r1;",
}


@pytest.mark.parametrize("name", RACES)
def test_blocks_race_in_global_memory(run, name):
    with configured(races=0):
        run(RACES[name], blocks=2, threads=1)
    with pytest.raises(DriverError, match=r"block 0: race: .* another block"):
        run(RACES[name], blocks=2, threads=1)


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ("red.global.add.u32 [%y], 1;", 4),
        ("st.global.u32 [%y], 7;", 7),
        ("st.global.u32 [%y], 7; ld.global.u32 %r1, [%y];", 7),
        ("cvt.u64.u32 %d1, %block; add.u64 %d1, %d1, %y; st.global.u8 [%d1], 1;", 0x01010101),
        (OWN_WORD_OF_BLOCK + "ld.global.u32 %r2, [%x+20]; st.global.u32 [%d1], %r2;", 5),
    ],
    ids=["atomics", "one value", "one value read back", "bytes of one word", "reads"],
)
def test_blocks_may_share_a_word_without_racing(run, body, word):
    assert run(body, blocks=4, threads=1)[0] == word


def test_blocks_of_two_launches_do_not_race(kernel_of):
    zeros = np.zeros(3, np.int32)
    kernel = kernel_of(OWN_WORD_OF_BLOCK + "st.global.u32 [%d1], %r1;")
    start = upload(zeros)
    for offset in (0, 4):
        launch(kernel, [start, start + offset], (2, 1), threads=1)
    assert download(start, zeros).tolist() == [1, 1, 2]


@pytest.mark.parametrize(
    ("access", "problem"),
    [
        ("st.global.u32 [%x+8], 1;", None),
        ("st.global.u32 [%x+12], 1;", "4 bytes at offset 12 of argument 0, which has 12"),
        ("ld.global.u32 %r1, [%x+16];", "4 bytes at offset 16 of argument 0"),
        ("ld.global.u8 %r1, [%y+-5];", "1 bytes at offset -5 of argument 1"),
        ("red.global.add.u32 [%x+16], 1;", "offset 16 of argument 0"),
        ("cp.async.cg.shared.global [tile], [%x], 16;", "16 bytes at offset 0"),
        ("cp.async.cg.shared.global [tile], [%x], 16, 12;", None),
        ("ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%x]; st.global.u32 [%y], %r3;", None),
        ("ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%x]; st.global.u32 [%y], %r4;", "16 bytes at offset 0"),
    ],
)
def test_an_overrun_into_the_next_buffer_is_seen_where_bounds_are_declared(kernel_of, access, problem):
    workspace = np.zeros(8, np.int32)

    def run_in_workspace(body):
        start = upload(workspace)
        launch(kernel_of(body), [start, start + 16], threads=1)
        download(start, workspace)

    run_in_workspace(access)
    declared = f"//double: bound %x, 12;\n//double: bound %y, 16;\n{access}"
    with pytest.raises(DriverError, match=problem) if problem else contextlib.nullcontext():
        run_in_workspace(declared)
