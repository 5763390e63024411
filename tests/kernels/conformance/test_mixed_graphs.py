"""The ops that read rows, at the shape of a graph that takes any mix of prefill and decode rows."""

import pytest

from tests.kernels.conformance import test_latent as latent
from tests.kernels.conformance import test_recurrent as recurrent
from tests.kernels.conformance.test_attention import PLAIN, ROUNDED_KV, attend
from tests.kernels.conformance.test_matrices import HALF_ADAPTERS
from tgi_py.kernels.operands import LoraPart

INTERPRETED = False  # whole models run at these shapes there
# (slot, tokens before, new tokens)
MIXES = {
    "both": [(3, 170, 1), (1, 0, 8), (0, 0, 9), (2, 60, 70)],
    "short": [(3, 170, 7), (1, 0, 8)],
    "long": [(0, 0, 9), (1, 5, 9), (2, 0, 9), (3, 0, 9)],
}
each_mix = pytest.mark.parametrize("rows", MIXES.values(), ids=MIXES)


def in_a_graph(case):
    def wrapped(ops, rig):
        rig.mixed_graphs = True
        return case(ops, rig)

    return wrapped


@each_mix
def test_attention(conforms, rows):
    conforms(in_a_graph(attend(rows, PLAIN, rotary=64)), tolerance=ROUNDED_KV)


@each_mix
def test_latent_attention(conforms, rows):
    conforms(in_a_graph(latent.attend(rows, latent.SMALL)), tolerance=ROUNDED_KV)


@each_mix
def test_lora(conforms, rows):
    def case(ops, rig):
        bank = ops.new_lora_bank(2, 64, 48, 16)
        for slot in range(2):
            bank.put(slot, [LoraPart(0, rig.host(8, 64, scale=1 / 8), rig.host(48, 8, scale=0.3))])
        batch = rig.batch(rows, adapters=[0, 1, -1, 0][: len(rows)])
        out = rig.random(batch.shape.tokens, 48)
        ops.lora(rig.random(len(out), 64), bank, batch, out)
        return [out]

    conforms(in_a_graph(case), tolerance=HALF_ADAPTERS)


def test_convolution(conforms):
    conforms(in_a_graph(recurrent.convolve(40, 4, False)))


def test_linear_attention(conforms):
    conforms(in_a_graph(recurrent.attend(*recurrent.HEADS["delta"])))
