"""The ops around a mixture's matmuls: routers, the clamped activation, biases and the sum."""

import math

import pytest
import torch

from tests.kernels.conformance.test_matrices import WORD_INPUTS
from tgi_py.kernels.operands import Code, RouterParams
from tgi_py.specs.activation import Activation
from tgi_py.specs.routing import Routing, Scoring

SIGMOID = Scoring.SIGMOID

# name: (experts, k, the rule, whether it has a selection bias, and per-expert scales)
ROUTERS = {
    "mixtral": (8, 2, Routing(), False, False),
    "qwen2": (60, 3, Routing(renormalize=False), False, False),
    "gemma4": (20, 4, Routing(), False, True),
    "llama4": (16, 1, Routing(SIGMOID, renormalize=False), False, False),
    "lfm2": (32, 4, Routing(SIGMOID, eps=0.1, scale=2.0), True, False),
    "deepseek2": (
        40,
        6,
        Routing(renormalize=False, groups=8, chosen_groups=3, group_top=1),
        False,
        False,
    ),
    "deepseek3": (72, 8, Routing(SIGMOID, scale=2.5, groups=6, chosen_groups=2), True, False),
    "phimoe": (12, 2, Routing(Scoring.SPARSE_MIXER, renormalize=False, margin=0.6), False, False),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_route(conforms, name):
    count, k, routing, biased, scaled = ROUTERS[name]

    def case(ops, rig):
        logits = rig.empty(5, count, torch.float32)
        logits.copy_(torch.randn(5, count, generator=rig.generator))[4] = math.nan
        logits[3] -= 4  # all negative
        bias, scales = map(rig.put, torch.randn(2, count, generator=rig.generator) / 4)
        router = RouterParams(routing, bias if biased else None, scales if scaled else None)
        experts, weights = rig.ints([[-1] * k] * 5), rig.put(torch.zeros(5, k))
        ops.route(logits, router, experts, weights)
        assert ((experts >= 0) & (experts < count)).all()
        return [experts[:4], weights[:4]]

    conforms(case, tolerance=1e-5, exact=True)


def test_combine(conforms):
    def case(ops, rig):
        weighted, plain, in_place = rig.empty(4, 100), rig.empty(4, 100), rig.random(4, 100)
        ops.moe_combine(rig.random(12, 100), rig.put(rig.host(4, 3)), weighted)
        ops.moe_combine(rig.random(12, 100), None, plain)
        ops.moe_combine(in_place, rig.put(rig.host(4, 1)), in_place)
        return [weighted, plain, in_place]

    conforms(case)


def test_clamped_swiglu(conforms):
    def case(ops, rig):
        out = rig.empty(2, 1100)
        ops.activate(rig.random(2, 2200, scale=3), Activation.QUICK_GELU, out, 2.5)
        return [out]

    conforms(case)


@pytest.mark.parametrize("quantised", [False, True])
def test_experts_with_biases(conforms, quantised):
    def case(ops, rig):
        weights = [
            rig.quantized(Code.TABLE4, 75, 160, 32) if quantised else rig.host(75, 160, scale=0.1)
            for _ in range(3)
        ]
        stack, out = ops.pack_experts(weights, 3, rig.host(3, 75)), rig.empty(6, 75)
        experts = ops.group_by_expert(rig.ints([[2, 0], [1, 2], [0, 1]]), 3)
        ops.expert_linear(rig.random(3, 160), stack, experts, out)
        return [out]

    conforms(case, cpu_tolerance=WORD_INPUTS * quantised)
