"""Each wait and fence that Hopper's instructions need is missed, in a kernel that is right with it."""

import numpy as np
import pytest
from cuda_double import DriverError

# One warpgroup multiplies ones that it stores itself.
PRODUCT = {
    "fill": """
        mov.b32 %r1, 0x3c003c00; mad.lo.u32 %r2, %thread, 16, tile;
        st.shared.v4.b32 [%r2], {%r1, %r1, %r1, %r1};
    """,
    "proxy fence": "fence.proxy.async.shared::cta;",
    "barrier": "bar.sync 0;",
    "multiply": """
        mov.u32 %r1, tile; shr.u32 %r1, %r1, 4; cvt.u64.u32 %d1, %r1; or.b64 %d1, %d1, 0x1000080000;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r4, %r5, %r6, %r7}, %d1, %d1, 0, 1, 1, 0, 0;
    """,
    "commit": "wgmma.commit_group.sync.aligned;",
    "wait": "wgmma.wait_group.sync.aligned 0;",
    "second barrier": "bar.sync 0;",
    "reuse": "st.shared.b32 [%slot], 0;",
    "use": "cvt.rzi.s32.f32 %r1, %r4; st.global.u32 [%y], %r1;",
}
# The first warp copies two words, in turn, through one stage. The second adds them up.
WAIT = "{{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [tile+{}], {}; @!p bra again; }}"
COPY = """
    mbarrier.arrive.expect_tx.shared::cta.b64 _, [tile+64], 16;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [%x+{}], 16, [tile+64];
"""
PIPELINE = {
    "start": """
        setp.eq.u32 %p1, %thread, 0; setp.eq.u32 %p2, %thread, 32;
        @%p1 mbarrier.init.shared::cta.b64 [tile+64], 1; @%p1 mbarrier.init.shared::cta.b64 [tile+72], 1;
        bar.sync 0; @%p2 bra consume; @!%p1 ret;
    """,
    "first copy": COPY.format(16),
    "empty": WAIT.format(72, 0),
    "second copy": COPY.format(32) + "ret; consume:",
    "first full": WAIT.format(64, 0),
    "first read": "ld.shared.u32 %r1, [tile];",
    "release": "mbarrier.arrive.shared::cta.b64 _, [tile+72];",
    "second full": WAIT.format(64, 1),
    "second read": "ld.shared.u32 %r2, [tile]; add.u32 %r1, %r1, %r2; st.global.u32 [%y], %r1;",
}
STORE = {
    "fill": "st.shared.v4.b32 [tile], {7, 7, 7, 7};",
    "proxy fence": "fence.proxy.async.shared::cta;",
    "copy": "cp.async.bulk.global.shared::cta.bulk_group [%y], [tile], 16; cp.async.bulk.commit_group;",
    "wait": "cp.async.bulk.wait_group.read 0;",
    "reuse": "st.shared.b32 [tile], 0;",
}
KERNELS = {"product": (PRODUCT, 128, 16), "pipeline": (PIPELINE, 64, 4 + 8), "store": (STORE, 1, 7)}
EARLY_RELEASE = {"first read": PIPELINE["release"], "release": WAIT.format(72, 0) + PIPELINE["first read"]}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_whole_kernel_is_right(run, kernel):
    steps, threads, want = KERNELS[kernel]
    assert run("\n".join(steps.values()), threads=threads)[0] == want


@pytest.mark.parametrize(
    ("kernel", "edits", "message"),
    [
        ("product", {"proxy fence": ""}, "no proxy fence since an ordinary store"),
        ("product", {"barrier": ""}, "race|before the wgmma"),
        ("product", {"wait": "", "reuse": ""}, "uses a register before its wgmma was awaited"),
        ("product", {"commit": "", "reuse": ""}, "uses a register before its wgmma was awaited"),
        ("product", {"wait": "wgmma.wait_group.sync.aligned 1;"}, "overwrites .* before the wgmma"),
        ("product", {"wait": "", "reuse": "", "use": ""}, "ends before a wgmma"),
        ("product", {"second barrier": ""}, "race"),
        ("pipeline", {"first full": ""}, "before the mbarrier phase"),
        ("pipeline", {"first full": WAIT.format(64, 1)}, "before the mbarrier phase"),
        ("pipeline", {"second full": WAIT.format(64, 0)}, "race: another warp read"),
        ("pipeline", {"empty": ""}, "more arrivals|before the mbarrier phase"),
        ("pipeline", EARLY_RELEASE, "race: another warp read"),
        ("pipeline", {"release": ""}, "deadlock"),
        ("store", {"proxy fence": ""}, "no proxy fence"),
        ("store", {"wait": ""}, "overwrites .* bulk store"),
    ],
)
def test_a_planted_fault(run, kernel, edits, message):
    steps, threads, _ = KERNELS[kernel]
    with pytest.raises(DriverError, match=message):
        run("\n".join((steps | edits).values()), threads=threads)


def test_warps_race_across_a_barrier_that_only_others_pass(run):
    body = """
        setp.lt.u32 %p1, %thread, 32;
        @%p1 st.shared.u32 [%slot], %thread;
        {}
        @!%p1 ld.shared.u32 %r1, [%slot+-128];
        @!%p1 st.global.u32 [%own_y], %r1;
    """
    assert np.array_equal(run(body.format("bar.sync 1, 64;"), threads=64)[32:], range(32))
    with pytest.raises(DriverError, match="race: another warp wrote"):
        run(body.format("selp.u32 %r2, 1, 2, %p1; bar.sync %r2, 32;"), threads=64)
