"""The PTX executor refuses PTX that is undefined on a GPU, and runs the same PTX once fixed."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.ptx import ExecutionError
from tests.support.ptx.snippets import decode, run

# %r0 and %d0 address a thread's own word, and %r1 and %d1 that of a thread in the next warp.
WORDS = """
    shl.b32 %r0, %t, 2; xor.b32 %r1, %r0, 128;
    mad.wide.u32 %d0, %r0, 1, %a0; mad.wide.u32 %d1, %r1, 1, %a0;"""
BARRIER = "bar.sync 0;"
COPY = "cp.async.ca.shared.global [%r0], [%d0], 4; cp.async.commit_group;"
DOT = """
    wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16
        {%r8, %r9, %r10, %r11}, {%r4, %r5, %r6, %r7}, 0x1000080000, 0, 1, 1, 0;
    wgmma.commit_group.sync.aligned;"""
DOT_WAIT = "wgmma.wait_group.sync.aligned 0;"

# What is reported; then the code before, what is missing, and the code after.
HAZARDS = {
    "shared, read after write": (
        "read of what another warp wrote",
        ("st.shared.b32 [%r0], %t;", BARRIER, "ld.shared.b32 %r2, [%r1];"),
    ),
    "shared, write after read": (
        "write to what another warp read",
        ("ld.shared.b32 %r2, [%r1];", BARRIER, "st.shared.b32 [%r0], %t;"),
    ),
    "shared, write after write": (
        "two warps write different values",
        ("st.shared.b32 [%r1], %t;", BARRIER, "st.shared.b32 [%r0], %t;"),
    ),
    "global, read after write": (
        "global race between threads",
        ("st.global.b32 [%d0], %t;", BARRIER, "ld.global.u8 %r2, [%d1+1];"),
    ),
    "global, write after read": (
        "global race between threads",
        ("ld.global.b32 %r2, [%d1];", BARRIER, "st.global.b8 [%d0+3], %t;"),
    ),
    "global, atomic after write": (
        "global race between threads",
        ("st.global.b32 [%d0], %t;", BARRIER, "atom.global.add.u32 %r2, [%d1], 1;"),
    ),
    "cp.async, no wait": (
        "before its wait",
        (COPY, "cp.async.wait_group 0;", BARRIER + "ld.shared.b32 %r2, [%r0];"),
    ),
    "cp.async, too short a wait": (
        "before its wait",
        (COPY + "cp.async.wait_group 1;", "cp.async.wait_group 0;", "ld.shared.b32 %r2, [%r0];"),
    ),
    "cp.async, no barrier after the wait": (
        "read of what another warp wrote",
        (COPY + BARRIER + "cp.async.wait_group 0;", BARRIER, "ld.shared.b32 %r2, [%r1];"),
    ),
    "wgmma, register operand": (
        "register operand is changed in flight",
        (DOT, DOT_WAIT, "mov.b32 %r5, 0;"),
    ),
    "wgmma, register operand of the newest group": (
        "register operand is changed in flight",
        (DOT + "wgmma.wait_group.sync.aligned 1;", DOT_WAIT, "mov.b32 %r5, 0;"),
    ),
    "wgmma, accumulator": (
        "accumulator is used in flight",
        (DOT, DOT_WAIT, "add.f32 %r2, %r8, %r9;"),
    ),
    "wgmma, shared operand": (
        "shared operand is overwritten in flight",
        (DOT, DOT_WAIT, BARRIER + "st.shared.b32 [%r0], %t;"),
    ),
    "wgmma, operand not yet published": (
        "read of what another warp wrote",
        ("st.shared.b32 [%r0], %t;", BARRIER, DOT + DOT_WAIT),
    ),
    "barrier under a branch": (
        "divergent barrier",
        ("setp.lt.u32 %p0, %t, 32;", "mov.pred %p0, 0;", f"@%p0 bra end; {BARRIER} end:"),
    ),
    "shuffle by half a warp": (
        "divergent",
        ("setp.lt.u32 %p0, %t, 16;", "mov.pred %p0, 1;", "@%p0 shfl.sync.idx.b32 %r2,%t,0,31,-1;"),
    ),
}


def execute(body, ctas=1):
    memory = torch.zeros(128, dtype=torch.int32)
    run(WORDS + body, memory, warps=4, ctas=ctas)
    return memory


@pytest.mark.parametrize("name", HAZARDS)
def test_missing_synchronisation(name):
    message, (before, missing, after) = HAZARDS[name]
    execute(before + missing + after)
    with pytest.raises(ExecutionError, match=message):
        execute(before + after)


@pytest.mark.parametrize(
    ("fine", "faulty", "message"),
    [
        ("ld.global.b32 %r2, [%a0+508]", "ld.global.b32 %r2, [%a0+512]", "out of bounds"),
        ("st.global.b8 [%a0], 1", "st.global.b8 [%a0+-1], 1", "out of bounds"),
        ("ld.global.b16 %h0, [%a0+2]", "ld.global.b32 %r2, [%a0+2]", "misaligned global"),
        ("ld.global.b64 %d2, [%a0+8]", "ld.global.v2.b64 {%d2,%d3}, [%a0+8]", "misaligned global"),
        ("ld.shared.b32 %r2, [4092]", "ld.shared.b32 %r2, [4096]", "shared access out of bounds"),
        ("st.shared.b16 [2], 0", "st.shared.b32 [2], 0", "misaligned shared"),
        ("ld.global.b32 %r2, [%d0]", "ld.global.b32 %r2, [%d5]", "global"),  # never written
    ],
)
def test_bad_address(fine, faulty, message):
    execute(fine + ";")
    with pytest.raises(ExecutionError, match=message):
        execute(faulty + ";")


@pytest.mark.parametrize("last", [1, 299], ids=["same batch", "another batch"])
@pytest.mark.parametrize("access", ["ld.global.b32 %r2, [%d0]", "st.global.b32 [%d0], 2"])
def test_no_barrier_orders_two_programs(last, access):
    body = f"""setp.eq.u32 %p0, %c, 0; setp.eq.u32 %p1, %c, {last};
        @%p0 st.global.b32 [%d0], 1; {BARRIER} @%p1 {access};"""
    with pytest.raises(ExecutionError, match="global race between programs"):
        execute(body, ctas=300)


def test_atomics_and_equal_stores_do_not_race():
    memory = execute("atom.global.add.u32 %r2, [%a0], 1; st.global.b32 [%a0+4], 7;", ctas=300)
    assert memory[:2].tolist() == [300 * 128, 7]


@pytest.mark.parametrize(
    "code",
    [
        "frobnicate.b32 %r0, %r1",
        "add.sat.s32 %r0, %r1, %r2",
        "add.s32 %r0, %r1, %r2, %r3",
        "add.s32 %r0, %r1, %clock",
        "max.relu.s32 %r0, %r1, %r2",
        "cvt.rn.relu.f16.f32 %h0, %r1",
        "prmt.b32.f4e %r0, %r1, %r2, %r3",
        "ld.volatile.global.b32 %r0, [%d0]",
        "ld.b32 %r0, [%d0]",
        "bar.sync 1",
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%r0}, {%r1}, {%r2}, {%r3}",
        ".shared .b8 buffer[16]",
    ],
)
def test_what_is_not_modelled_is_refused_even_if_never_reached(code):
    with pytest.raises(ExecutionError, match="unknown"):
        decode(f"ret; {code};")
