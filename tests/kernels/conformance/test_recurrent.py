"""The convolution and the scans, over several steps: only later outputs can show a state."""

import math
from dataclasses import replace

import pytest
import torch

from tgi_py.kernels.recurrent import (
    ConvParams,
    LinearAttentionParams,
    ScanState,
    SelectiveScanParams,
)
from tgi_py.specs.layers.recurrence import (
    LOG_TOKENS,
    linear_attention_shapes,
    selective_scan_shapes,
)

STATE_TABLE = [3, 0, 2]
UNUSED_ENTRY = 1
# Rows are (slot, tokens before, new tokens). Slot 0 has none, some and all of its drafts accepted,
# and runs one row twice. Slot 1 has two long rows. Slot 2 is given to a new sequence.
STEPS = [
    [(0, 0, 2), (2, 0, 1), (1, 0, 70)],
    [(0, 2, 8), (2, 1, 1), (1, 70, 9)],
    [(0, 3, 8), (1, 79, 1), (2, 0, 33)],
    [(0, 11, 4), (1, 80, 5)],
    [(0, 11, 4), (2, 33, 1)],
    [(1, 82, 1), (0, 13, 12)],
    [(0, 25, 1)],
]
FEW_STEPS = [[(0, 0, 3), (1, 0, 35)], [(1, 35, 1), (0, 2, 9)]]

# (heads, key heads, key size, value size, whether it is the delta rule)
HEADS = {
    "delta": (4, 2, 16, 48, True),
    "delta-odd": (2, 2, 10, 6, True),
    "mamba2": (3, 1, 24, 20, False),
}
REAL_HEADS = {
    "qwen3.5": (2, 1, 128, 128, True),
    "nemotron-3": (2, 1, 128, 64, False),
    "nemotron-h": (1, 1, 256, 80, False),
}


def run_steps(rig, steps, shapes, run):
    """The real tokens' outputs of `run(states, batch, tokens)` at each step."""
    states = [rig.put(torch.full((len(STATE_TABLE) + 1, *shape), math.nan)) for shape in shapes]
    outputs = []
    for rows in steps:
        batch = replace(rig.batch(rows), state_table=rig.ints(STATE_TABLE))
        outputs.append(run(states, batch, batch.shape.tokens)[: sum(row[2] for row in rows)])
    if not states[0].is_meta:  # as it is where kernels are only compiled
        assert all(state[UNUSED_ENTRY].isnan().all() for state in states)
        assert not any(out.isnan().any() for out in outputs)
    return outputs


def convolve(channels, taps, gated, steps=STEPS):
    def case(ops, rig):
        bias = rig.put(rig.host(channels)) if taps % 2 else None
        conv = ConvParams(rig.put(rig.host(taps, channels, scale=0.5)), bias, gated)

        def run(states, batch, tokens):
            x, out = rig.random(tokens, channels * (3 if gated else 1)), rig.empty(tokens, channels)
            ops.causal_conv(x, conv, states[0], batch, out)
            return out

        return run_steps(rig, steps, [(taps - 1 + LOG_TOKENS, channels)], run)

    return case


def attend(heads, key_heads, key_size, value_size, delta, steps=STEPS, key_noise=1.0):
    def case(ops, rig):
        rate, bias, skip = -(rig.host(heads) - 3).exp(), rig.host(heads), rig.host(heads)
        params = LinearAttentionParams(
            heads, key_heads, key_size, value_size, rig.put(rate), rig.put(bias)
        )
        if not delta:
            params = replace(params, skip=rig.put(skip), min_step=0.1, max_step=1.5)

        def run(states, batch, tokens):
            q = rig.random(tokens, key_heads * key_size, scale=key_size**-0.5)
            k = rig.random(tokens, key_heads * key_size, scale=key_noise / 4)
            if key_noise < 1:
                k.copy_((k.float() + 1).to(rig.precision))
            v, dt = rig.random(tokens, heads * value_size), rig.random(tokens, heads, scale=3)
            beta = rig.random(tokens, heads, scale=3) if delta else None
            out = rig.empty(tokens, heads * value_size)
            ops.linear_attention(q, k, v, dt, beta, params, ScanState(*states), batch, out)
            return out * key_size**0.5 if delta else out  # so that they are near 1

        return run_steps(rig, steps, linear_attention_shapes(heads, key_size, value_size), run)

    return case


def select(channels, size, steps=STEPS):
    def case(ops, rig):
        rate = -(rig.host(size, channels) - 2).exp()
        params = SelectiveScanParams(rig.put(rate), rig.put(rig.host(channels)))

        def run(states, batch, tokens):
            x, dt = rig.random(tokens, channels), rig.random(tokens, channels, scale=3)
            b, c = (rig.random(tokens, size, scale=0.3) for _ in range(2))
            out = rig.empty(tokens, channels)
            ops.selective_scan(x, dt, b, c, params, ScanState(*states), batch, out)
            return out

        return run_steps(rig, steps, selective_scan_shapes(channels, size), run)

    return case


@pytest.mark.parametrize(
    ("channels", "taps", "gated"),
    [(40, 4, False), (136, 3, True), pytest.param(530, 16, False, marks=pytest.mark.slow)],
)
def test_causal_conv(conforms, channels, taps, gated):
    conforms(convolve(channels, taps, gated), aligned=gated)


@pytest.mark.parametrize("name", HEADS)
def test_linear_attention(conforms, name):
    conforms(attend(*HEADS[name]), aligned=name != "delta-odd")


@pytest.mark.parametrize("name", REAL_HEADS)
def test_linear_attention_at_real_head_sizes(conforms, name):
    conforms(attend(*REAL_HEADS[name], steps=FEW_STEPS))


def test_the_delta_rule_on_keys_that_are_nearly_alike(conforms):
    """As a run of one token gives. A chunk's triangular system is then at its hardest."""
    conforms(attend(1, 1, 16, 16, True, steps=[[(0, 0, 70)]], key_noise=0.05))


@pytest.mark.parametrize(
    ("channels", "size"), [(72, 16), pytest.param(130, 5, marks=pytest.mark.slow)]
)
def test_selective_scan(conforms, channels, size):
    conforms(select(channels, size), aligned=size == 16)


def test_every_recurrent_kernel_briefly(conforms):
    conforms(convolve(32, 4, False, FEW_STEPS))
    conforms(attend(1, 1, 128, 128, True, steps=FEW_STEPS))
    conforms(select(64, 16, FEW_STEPS))
