"""Ops that treat each token by itself."""

from dataclasses import replace

import pytest
import torch

from tgi_py.kernels.operands import NormParams
from tgi_py.specs.activation import Activation

ROWS = [(3, 70, 1), (0, 0, 3), (5, 900, 9)]


def make_norm(rig, *shape, centered):
    bias = rig.put(rig.host(*shape)) if centered else None
    return NormParams(rig.put(rig.host(*shape)), bias, 1e-5, centered)


def test_read_tokens(conforms):
    def case(ops, rig):
        batch = rig.batch(ROWS)
        out = rig.ints([-7] * batch.shape.tokens)
        ops.read_tokens(batch, out)
        return [out]

    conforms(case)


def test_gather(conforms):
    def case(ops, rig):
        out = rig.empty(4, 72)
        ops.gather(rig.random(9, 72), rig.ints([8, 0, 3, 3]), out)
        return [out]

    conforms(case, exact=True)


def test_add(conforms):
    def case(ops, rig):
        out = rig.random(3, 100)
        ops.add(rig.random(3, 100), out, 0.25)
        return [out]

    conforms(case)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("width", [64, 580])
def test_norm(conforms, width, centered):
    def case(ops, rig):
        norm, out = make_norm(rig, width, centered=centered), rig.empty(3, width)
        x = rig.random(3, width, scale=300)  # whose squares overflow fp16
        ops.norm(x, norm, out)
        ops.norm(x, norm, x)
        return [out, x]

    conforms(case)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("into", ["apart", "x", "residual"])
def test_add_norm(conforms, into, centered):
    def case(ops, rig):
        x, residual = rig.random(3, 200), rig.random(3, 200)
        out = {"apart": rig.empty(3, 200), "x": x, "residual": residual}[into]
        ops.add_norm(x, residual, make_norm(rig, 200, centered=centered), out, scale=0.5)
        return [out, residual]

    conforms(case)


@pytest.mark.parametrize("centered", [False, True])
def test_norm_heads(conforms, centered):
    def case(ops, rig):
        x = rig.random(2, 3 * 80)
        ops.norm_heads(x, make_norm(rig, 3, 80, centered=centered))
        return [x]

    conforms(case)


@pytest.mark.parametrize("width", [48, 1100])
def test_a_norm_in_two_slices(conforms, width):
    def case(ops, rig):
        x = rig.random(3, width, scale=300)  # whose squares overflow fp16
        squares = rig.empty(3, 1, torch.float32)
        ops.sum_squares(x, 0.5 / width, squares)
        ops.norm_slice(squares, make_norm(rig, width, centered=False), x)
        return [squares, x]

    conforms(case)


def test_rescale(conforms):
    def case(ops, rig):
        x = rig.random(3, 100)
        ops.rescale(rig.put([0.3]), x)
        return [x]

    conforms(case)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", Activation, ids=lambda a: a.name)
def test_activate(conforms, activation, gated):
    def case(ops, rig):
        x, out = rig.random(2, 1100 * (1 + gated), scale=3), rig.empty(2, 1100)
        x[0, 1100:] /= 16  # so that 200 squared, times this, fits fp16
        x[0, 0], x[0, 1] = -200, 200  # whose exponentials overflow
        ops.activate(x, activation, out)
        return [out]

    conforms(case)


def test_sigmoid_gate(conforms):
    def case(ops, rig):
        gate, x = rig.random(2, 1100, scale=3), rig.random(2, 1100)
        gate[0, 0], gate[0, 1] = -200, 200  # whose exponentials overflow
        ops.sigmoid_gate(gate, x)
        return [x]

    conforms(case)


def test_angles(conforms):
    def case(ops, rig):
        batch = rig.batch([*ROWS, (7, 130_000, 9)])
        frequencies = rig.put(torch.rand(8, 21, generator=rig.generator))
        out = rig.empty(batch.shape.tokens, 40, torch.float32)
        ops.angles(frequencies, batch, out)
        return [out[:-2]]

    conforms(case, tolerance=1e-5, exact=True)


def test_angles_of_three_axes(conforms):
    def case(ops, rig):
        batch = rig.batch([*ROWS, (7, 3000, 9)])
        batch = replace(batch, rope_offsets=rig.ints(-rig.integers(900, batch.shape.tokens, 3)))
        frequencies = rig.put(torch.rand(8, 21, generator=rig.generator))
        out = rig.empty(batch.shape.tokens, 40, torch.float32)
        ops.angles(frequencies, batch, out, rig.ints(rig.integers(3, 20)))
        return [out[:-2]]

    conforms(case, tolerance=1e-5, exact=True)


def test_add_gated(conforms):
    def case(ops, rig):
        out = rig.random(4, 100)
        ops.add_gated(rig.random(4, 100), rig.random(4, 1, torch.float32), out)
        return [out]

    conforms(case)


@pytest.mark.parametrize("cap", [None, 30.0])
def test_scale_logits(conforms, cap):
    def case(ops, rig):
        logits = rig.random(2, 1001, torch.float32, scale=40)
        ops.scale_logits(logits, 0.7, cap)
        return [logits]

    conforms(case, tolerance=2e-5, exact=True)


def test_a_replay_reads_its_buffers_afresh(conforms):
    def case(ops, rig):
        x, hidden, out = rig.random(2, 64), rig.empty(2, 64), rig.empty(2, 48)
        norm, matrix = make_norm(rig, 64, centered=False), ops.pack(rig.host(48, 64, scale=0.125))

        def step():
            ops.norm(x, norm, hidden)
            ops.linear(hidden, matrix, out)

        replay = ops.runtime.capture(step)
        x.copy_(rig.host(2, 64))
        replay()
        return [out]

    conforms(case)
