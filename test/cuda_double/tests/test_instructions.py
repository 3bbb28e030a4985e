"""Instructions at their edges. The values are those that the PTX manual gives."""

import numpy as np
import pytest
from cuda_double.summarise_profile import Totals, launches

NAN, ONE, MINUS_ZERO = "0f7FC00000", "0f3F800000", "0f80000000"


@pytest.mark.parametrize(
    ("body", "bits"),
    [
        ("mul.hi.s32 %r1, -2, 3;", 0xFFFFFFFF),
        ("mul.hi.u64 %d1, -1, -1; cvt.u32.u64 %r1, %d1;", 0xFFFFFFFE),
        ("mul.wide.s32 %d1, -2, 3; mov.b64 {_, %r1}, %d1;", 0xFFFFFFFF),
        ("dp4a.s32.s32 %r1, 0x80FF0203, 0x7F80FE04, 5;", -128 * 127 + 128 - 4 + 12 + 5 + 2**32),
        ("div.s32 %r1, 0x80000000, -1;", 0x80000000),
        ("rem.s32 %r1, -7, 2;", 0xFFFFFFFF),
        ("shl.b32 %r1, 1, 32;", 0),
        ("shr.s32 %r1, -8, 40;", 0xFFFFFFFF),
        ("shr.u16 %h1, -1, 4; cvt.u32.u16 %r1, %h1;", 0xFFF),
        ("bfe.s32 %r1, 0xF0, 4, 4;", 0xFFFFFFFF),
        ("bfi.b32 %r1, 0xAB, 0x1111, 4, 8;", 0x1AB1),
        ("prmt.b32 %r1, 0x33221180, 0x77665544, 0x8471;", 0xFF447711),
        ("shf.l.wrap.b32 %r1, 0x80000000, 1, 33;", 3),
        ("lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x96;", 0x96),
        ("brev.b32 %r1, 6;", 0x60000000),
        ("clz.b64 %r1, 1;", 63),
        ("min.s16x2 %r1, 0x0001FFFF, 0xFFFE0002;", 0xFFFEFFFF),
        (f"min.f32 %r1, {NAN}, {ONE};", 0x3F800000),
        (f"max.f32 %r1, {ONE}, {NAN};", 0x3F800000),
        (f"max.NaN.f32 %r1, {NAN}, {ONE};", 0x7FFFFFFF),
        (f"min.f32 %r1, 0f00000000, {MINUS_ZERO};", 0x80000000),
        (f"max.f32 %r1, {MINUS_ZERO}, 0f00000000;", 0),
        ("ex2.approx.ftz.f32 %r1, 0fC3000000;", 0),
        ("fma.rn.f16x2 %r1, 0x40003C00, 0x40004000, 0x3C003C00;", 0x45004200),
        (f"setp.ltu.f32 %p1, {NAN}, {ONE}; selp.u32 %r1, 1, 2, %p1;", 1),
        (f"setp.ne.f32 %p1|%p2, {NAN}, {ONE}; selp.u32 %r1, 1, 2, %p2;", 1),
        ("setp.eq.u32 %p1, 0, 1; setp.lt.and.s32 %p2, -1, 0, !%p1; selp.u32 %r1, 1, 2, %p2;", 1),
        ("cvt.rni.s32.f32 %r1, 0f40200000;", 2),
        ("cvt.rzi.s32.f32 %r1, 0f7F000000;", 0x7FFFFFFF),
        (f"cvt.rzi.s32.f32 %r1, {NAN};", 0),
        ("cvt.s32.s8 %r1, 0x180;", 0xFFFFFF80),
        (f"cvt.rn.bf16x2.f32 %r1, 0f3F818000, {ONE};", 0x3F823F80),
        ("cvt.rna.tf32.f32 %r1, 0f3F801000;", 0x3F802000),
        ("st.global.u8 [%x], 0x80; ld.global.s8 %d1, [%x]; mov.b64 {_, %r1}, %d1;", 0xFFFFFFFF),
        ("atom.global.cas.b32 %r2, [%x+4], 1, 9; atom.global.exch.b32 %r1, [%x+4], 0;", 9),
    ],
)
def test_a_result(run, body, bits):
    assert run(f"{body} st.global.u32 [%y], %r1;", threads=1).view(np.uint32)[0] == bits


def test_lanes_split_and_meet_again(run):
    body = """
        mov.u32 %r1, 0;
        again: add.u32 %r1, %r1, 1;
        setp.lt.u32 %p1, %r1, %thread;
        @%p1 bra again;
        shfl.sync.bfly.b32 %r2, %r1, 1, 31, -1;
        st.global.u32 [%own_y], %r2;
    """
    assert run(body)[:32].tolist() == [max(lane ^ 1, 1) for lane in range(32)]


def test_lanes_jump_through_a_table(run):
    body = """
        rem.u32 %r1, %thread, 3;
        $table: .branchtargets
            $second,
            $first,
            $second;
        brx.idx %r1, $table;
        $first: st.global.u32 [%own_y], 1; ret;
        $second: st.global.u32 [%own_y], 2;
    """
    assert run(body, threads=6)[:6].tolist() == [2, 1, 2, 2, 1, 2]


def test_the_profile_counts_bank_conflicts_and_sectors(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_DOUBLE_PROFILE", str(tmp_path / "profile"))
    run("""
        mad.lo.u32 %r1, %thread, 16, tile;
        st.shared.u32 [%r1], %thread;
        mad.wide.u32 %d1, %thread, 8, %x;
        ld.global.u32 %r2, [%d1];
    """)
    ((_, by_opcode),) = launches(tmp_path / "profile")
    assert by_opcode["st.shared.u32"] == Totals(runs=1, cost=4, least_cost=1)
    assert by_opcode["ld.global.u32"] == Totals(runs=1, cost=8, least_cost=4)
