"""Penalties, masks and the choice of a token."""

import math

import pytest
import torch

FP32 = {"tolerance": 1e-4, "exact": True}


def sample(ops, rig, logits, sampling_params):
    tokens, logprobs = (
        rig.ints([-1] * len(sampling_params)),
        rig.put(torch.ones(len(sampling_params))),
    )
    ops.sample(logits, rig.sampling_batch(sampling_params), tokens, logprobs)
    return tokens, logprobs


def test_penalize(conforms):
    def case(ops, rig):
        sampling_params = [
            {"repetition": 1.3},
            {"frequency": 0.25, "presence": -0.5},
            {"repetition": 0.8, "frequency": 0.1},
            {},
            {"repetition": 2.0},
        ]
        sampling_batch = rig.sampling_batch(
            sampling_params, [1, 0, 7, 2, -1], [9, 1000, 40, 5, 5], [0, 30, 40, 0, 0]
        )
        logits = rig.random(5, 61, torch.float32)
        ops.penalize(logits, sampling_batch)
        return [logits]

    conforms(case, **FP32)


def test_forbid(conforms):
    def case(ops, rig):
        logits = rig.random(2, 5001, torch.float32)
        allowed = rig.integers(256, 2, 157 * 4).to(torch.uint8).view(torch.int32)
        ops.apply_token_mask(logits, rig.ints(allowed))
        return [logits]

    conforms(case, exact=True)


@pytest.mark.parametrize("vocabulary", [37, 9001])
def test_sample(conforms, vocabulary):
    sampling_params = [
        {"top_k": 3, "top_p": 0.1},  # greedy all the same
        {"temperature": 1.0, "draw": 0.37},
        {"temperature": 0.7, "top_k": 5, "draw": 0.9},
        {"temperature": 1.2, "top_p": 0.8, "draw": 0.55},
        {"temperature": 1.0, "typical_p": 0.6, "draw": 0.2},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.9, "typical_p": 0.8, "draw": 0.7},
        {"temperature": 1.0, "top_k": 10**6, "top_p": 1e-9, "draw": 0.99},
        {"temperature": 1e-30, "draw": 0.5},
        {"temperature": 1.5, "min_p": 0.02, "draw": 0.8},
        {"temperature": 3.0, "top_p": 0.9, "min_p": 0.1, "typical_p": 0.7, "draw": 0.3},
        {"temperature": 1.0, "min_p": 1.0, "draw": 0.99},
        {"temperature": 1.0, "min_p": 1e-44, "draw": 0.5},  # a subnormal
    ]

    def case(ops, rig):
        logits = rig.random(len(sampling_params), vocabulary, torch.float32, scale=4)
        logits[:, 1::5] = -math.inf
        return [*sample(ops, rig, logits, sampling_params), logits]

    conforms(case, **FP32)


def test_ties_and_the_ends_of_the_draw(conforms):
    last = 1 - 2**-24
    sampling_params = [
        {},
        {"temperature": 1.0, "top_k": 1, "draw": 0.0},
        {"temperature": 1.0, "top_k": 2, "draw": last},
        {"temperature": 1.0, "top_p": 0.1, "draw": 0.5},
    ]

    def case(ops, rig):
        logits = rig.random(4, 9001, torch.float32)
        logits[:, [8200, 17, 4000]] = 20.0
        tokens, logprobs = sample(ops, rig, logits, sampling_params)
        assert tokens.tolist() == [17, 17, 8200, 4000]
        return [logprobs, logits]

    conforms(case, **FP32)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_spoils_no_other(conforms, temperature):
    def case(ops, rig):
        logits = rig.random(4, 100, torch.float32)
        logits[0, 40], logits[1, 99], logits[2] = math.nan, math.inf, -math.inf
        sampling_params = [{"temperature": temperature, "top_p": 0.9, "draw": 0.5}] * 4
        tokens, logprobs = sample(ops, rig, logits, sampling_params)
        assert logprobs.isnan().tolist() == [True, True, True, False]
        return [tokens, logprobs]

    conforms(case, **FP32)


def test_write_tokens(conforms):
    def case(ops, rig):
        sampling_batch = rig.sampling_batch([{}] * 3, slots=[7, -1, 0], lengths=[1024, 3, 1])
        ops.write_tokens(rig.ints([501, 502, 503]), sampling_batch)
        return [sampling_batch.history]

    conforms(case)
