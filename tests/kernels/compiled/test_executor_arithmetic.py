"""The PTX executor's results, against the PTX ISA's definitions and against torch."""

import pytest
import torch

pytest.importorskip("triton")

from tests.support.ptx.snippets import run

HALVES = {"bf16": torch.bfloat16, "f16": torch.float16}
NAN, INF, ONE = "0f7FC00000", "0f7F800000", "0f3F800000"

# %r0 after each. The values follow from the instruction's description in the PTX ISA.
CASES = {
    "shl.b32 %r0, 1, 32": 0,
    "mov.b32 %r1, 257; shl.b32 %r0, 1, %r1": 0,
    "shr.s32 %r0, -8, 40": -1,
    "mov.b32 %r1, -1; shr.s32 %r0, -8, %r1": -1,
    "shr.u32 %r0, -8, 1": 0x7FFFFFFC,
    "mov.b32 %r1, 65536; shr.u16 %h0, 8, %r1; cvt.u32.u16 %r0, %h0": 0,
    "shf.l.wrap.b32 %r0, 0x80000000, 1, 33": 3,
    "shf.r.clamp.b32 %r0, 5, 7, 99": 7,
    "bfe.u32 %r0, 0xABCD, 4, 8": 0xBC,
    "bfe.s32 %r0, 0xABCD, 4, 8": 0xBC - 256,
    "bfe.s32 %r0, 0x80000000, 28, 8": -8,
    "bfe.s32 %r0, -1, 4, 0": 0,
    "bfi.b32 %r0, 0xFF, 0x1000, 4, 4": 0x10F0,
    "bfi.b32 %r0, 7, -1, 0, 32": 7,
    "prmt.b32 %r0, 0x33221100, 0x77665544, 0x0527": 0x00552277,
    "prmt.b32 %r0, 0x00007F80, 0, 0x9880": 0x00FFFF80,
    "lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
    "popc.b32 %r0, 0xF1": 5,
    "clz.b32 %r0, 0x100": 23,
    "div.s32 %r0, -7, 2": -3,
    "rem.s32 %r0, -7, 2": -1,
    "min.u32 %r0, -1, 3": 3,
    "min.s32 %r0, -1, 3": -1,
    "mul.hi.s32 %r0, -2, 0x40000000": -1,
    "mul.hi.u32 %r0, -2, 0x40000000": 0x3FFFFFFF,
    "mul.hi.u64 %d0, -1, 6; cvt.u32.u64 %r0, %d0": 5,
    "mad.wide.s32 %d0, -3, 0x7FFFFFFF, 1; mov.b64 {%r1, %r0}, %d0": -2,
    "mad.lo.cc.u32 %r1, -1, 1, 1; madc.hi.u32 %r0, 0x10000, 0x20000, 4": 7,
    "mov.b32 %r0, {1, 2}": 0x20001,
    "cvt.s32.s8 %r0, 0x180": -128,
    "cvt.rzi.s32.f32 %r0, 0fC0300000": -2,  # -2.75
    "cvt.rni.s32.f32 %r0, 0f40200000": 2,  # 2.5
    f"cvt.rzi.s32.f32 %r0, {INF}": 0x7FFFFFFF,
    f"cvt.rzi.s32.f32 %r0, {NAN}": 0,
    "cvt.rzi.u32.f32 %r0, 0fC0300000": 0,
    "cvt.rn.f32.s32 %r0, 16777219": 0x4B800002,
    "cvt.rz.f32.s32 %r0, 16777219": 0x4B800001,
    "cvt.rz.f16.f32 %h0, 0f47C35000; cvt.u32.u16 %r0, %h0": 0x7BFF,  # 100000
    f"cvt.rn.bf16x2.f32 %r0, {ONE}, 0fC0000000": 0x3F80C000,
    f"cvt.sat.f32.f32 %r0, {NAN}": 0,
    f"cvt.rn.satfinite.e4m3x2.f32 %h0, {INF}, {NAN}; cvt.u32.u16 %r0, %h0": 0x7E7F,
    "cvt.rn.f16x2.e4m3x2 %r0, 0x38C0": 0x3C00C000,
    f"max.f32 %r0, {NAN}, {ONE}": 0x3F800000,
    f"max.NaN.f32 %r1, {NAN}, {ONE}; setp.nan.f32 %p0, %r1, %r1; selp.b32 %r0, 1, 0, %p0": 1,
    f"min.xorsign.abs.f32 %r0, 0fC0000000, {ONE}": 0xBF800000,
    f"setp.ne.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 0, %p0": 0,
    f"setp.ltu.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 0, %p0": 1,
    f"mul.ftz.f32 %r0, 0f80000001, {ONE}": 0x80000000,
    f"add.rm.f32 %r0, {ONE}, 0f80000001": 0x3F7FFFFF,
    f"add.rp.f32 %r0, {ONE}, 0f00000001": 0x3F800001,
    # Each product lies halfway between two results, so a tiny addend decides, if rounded once.
    "fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0f00000001": 0x3F801001,
    "fma.rn.bf16x2 %r0, 0x3F883F88, 0x3F883F88, 0x00018001": 0x3F913F90,
    "add.u32 %r0, %r9, 0": -1,  # never written
    "ld.shared.b32 %r0, [global_smem+64]": -1,  # likewise
    "{ .reg .b16 x; mov.b16 x, 1; } { .reg .b32 x; mov.b32 x, 0x10000; mov.b32 %r0, x; }": 0x10000,
}


@pytest.mark.parametrize("code", CASES)
def test_corner_case(code):
    out = torch.zeros(1, dtype=torch.int32)
    run(f"{code}; st.global.b32 [%a0], %r0;", out)
    assert hex(out.item() & 0xFFFFFFFF) == hex(CASES[code] & 0xFFFFFFFF)


def map_words(code, *inputs):
    """%r0 for each word of the inputs, which `code` finds in %r1, %r2, ..."""
    inputs = [tensor.view(torch.int32) for tensor in inputs]
    out = torch.empty_like(inputs[0])
    body = "mad.lo.u32 %r9, %c, 128, %t; mul.wide.u32 %d0, %r9, 4;"
    for i in range(1, len(inputs) + 1):
        body += f"add.u64 %d1, %a{i}, %d0; ld.global.b32 %r{i}, [%d1];"
    body += f"{code}; add.u64 %d1, %a0, %d0; st.global.b32 [%d1], %r0;"
    run(body, out, *inputs, warps=4, ctas=len(out) // 128)
    return out


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert (result.float().signbit() == expected.float().signbit())[~expected.isnan()].all()


def around_every_tie():
    """Float32 values at and beside each midpoint of two neighbours in a narrower format."""
    ties = torch.arange(1 << 20, dtype=torch.int32) << 12
    return torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)


@pytest.mark.parametrize("kind", HALVES)
def test_rounding_to_a_half(kind):
    x = around_every_tie()
    out = map_words(f"cvt.rn.{kind}.f32 %h0, %r1; cvt.f32.{kind} %r0, %h0", x)
    assert_same(out.view(torch.float32), x.to(HALVES[kind]).float())


@pytest.mark.parametrize(
    ("kind", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)]
)
def test_rounding_to_fp8(kind, dtype):
    x, limit = torch.arange(1 << 16).to(torch.int16).view(torch.float16), torch.finfo(dtype).max
    out = map_words(f"cvt.rn.satfinite.{kind}x2.f16x2 %h0, %r1; cvt.rn.f16x2.{kind}x2 %r0, %h0", x)
    assert_same(out.view(torch.float16), x.clamp(-limit, limit).to(dtype).half())


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_arithmetic_on_pairs_of_halves(kind, name):
    bits = torch.randint(1 << 16, (2, 1 << 16), generator=torch.Generator().manual_seed(0))
    x, y = bits.to(torch.int16).view(HALVES[kind])
    out = map_words(f"{name}.{kind}x2 %r0, %r1, %r2", x, y)
    assert_same(out.view(x.dtype), getattr(torch, name)(x, y))


@pytest.mark.parametrize(
    ("code", "source"),
    [
        ("shfl.sync.bfly.b32 %r0, %r1, 5, 31, -1", lambda lane: lane ^ 5),
        ("shfl.sync.up.b32 %r0, %r1, 3, 0, -1", lambda lane: lane - 3 * (lane >= 3)),
        ("shfl.sync.down.b32 %r0, %r1, 3, 31, -1", lambda lane: lane + 3 * (lane < 29)),
        ("shfl.sync.idx.b32 %r0, %r1, 2, 0x181F, -1", lambda lane: lane // 8 * 8 + 2),
        ("redux.sync.max.s32 %r0, %r1, -1", lambda lane: 31),
    ],
)
def test_exchanges_within_a_warp(code, source):
    out = map_words(code, torch.arange(256, dtype=torch.int32))
    assert out.tolist() == [i // 32 * 32 + source(i % 32) for i in range(256)]


def small_integers(*shape, dtype):
    return torch.randint(-8, 8, shape, generator=torch.Generator().manual_seed(sum(shape))).to(
        dtype
    )


def fragments(matrix, count, place):
    """[lanes, count]: element i of a lane is at `place(lane // 4, lane % 4, i)`."""
    rows = [[matrix[place(lane // 4, lane % 4, i)] for i in range(count)] for lane in range(32)]
    return torch.tensor(rows, dtype=matrix.dtype)


@pytest.mark.parametrize("kind", HALVES)
def test_mma_takes_its_fragments_as_the_isa_lays_them_out(kind):
    a, b = small_integers(16, 16, dtype=HALVES[kind]), small_integers(16, 8, dtype=HALVES[kind])
    c = small_integers(16, 8, dtype=torch.float32).flip(0)

    def of_sums(group, member, i):
        return group + 8 * (i >= 2), 2 * member + i % 2

    left = fragments(
        a, 8, lambda g, m, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * m + i % 2 + i // 4 * 8)
    )
    right = fragments(b, 4, lambda g, m, i: (2 * m + i % 2 + 8 * (i >= 2), g))
    sums, all_sums = fragments(c, 4, of_sums), "{%r6, %r7, %r8, %r9}"
    run(
        f"""
        mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        mad.wide.u32 %d1, %t, 8, %a1; ld.global.v2.b32 {{%r4, %r5}}, [%d1];
        mad.wide.u32 %d2, %t, 16, %a2; ld.global.v4.b32 {all_sums}, [%d2];
        mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
            {all_sums}, {{%r0, %r1, %r2, %r3}}, {{%r4, %r5}}, {all_sums};
        st.global.v4.b32 [%d2], {all_sums};""",
        *(left, right, sums),
    )
    assert torch.equal(sums, fragments(a.float() @ b.float() + c, 4, of_sums))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_each_lane_two_neighbours_of_each_tile(transposed):
    tiles, out = torch.arange(256, dtype=torch.int16), torch.zeros(32, 4, dtype=torch.int16)
    run(
        f"""
        mad.wide.u32 %d0, %t, 16, %a0; ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%d0];
        shl.b32 %r4, %t, 4; st.shared.v4.b32 [%r4], {{%r0, %r1, %r2, %r3}};
        ldmatrix.sync.aligned.m8n8.x2{".trans" * transposed}.shared.b16 {{%r5, %r6}}, [%r4];
        mad.wide.u32 %d1, %t, 8, %a1; st.global.v2.b32 [%d1], {{%r5, %r6}};""",
        *(tiles, out),
    )
    tiles = tiles.view(4, 8, 8).mT if transposed else tiles.view(4, 8, 8)
    assert torch.equal(out, fragments(tiles, 4, lambda g, m, i: (i // 2, g, 2 * m + i % 2)))


def test_threads_and_programs_that_loop_for_different_times_meet_again():
    out = torch.zeros(5, 64, dtype=torch.int32)
    run(
        """
        mov.b32 %r0, 0; and.b32 %r1, %t, 3; mul.lo.u32 %r1, %r1, %c;
        setp.eq.u32 %p0, %c, 3; @%p0 ret;
        again: setp.eq.u32 %p0, %r1, 0; @%p0 bra done;
        add.u32 %r0, %r0, %r1; sub.u32 %r1, %r1, 1; bra again;
        done: bar.sync 0; shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;
        mad.lo.u32 %r2, %c, 64, %t; mad.wide.u32 %d0, %r2, 4, %a0; st.global.b32 [%d0], %r0;""",
        out,
        warps=2,
        ctas=5,
    )
    n = torch.tensor([0, 1, 2, 0, 4])[:, None] * ((torch.arange(64) ^ 1) % 4)
    assert out.tolist() == (n * (n + 1) // 2).tolist()
