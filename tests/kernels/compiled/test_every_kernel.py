"""A few conformance cases that between them execute every kernel, for `make test`.

The whole suite on compiled kernels is slow, and left to `make test-compiled`.
"""

from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.conformance import test_encoder as encoder
from tests.kernels.conformance import test_latent as latent
from tests.kernels.conformance import test_matrices as matrices
from tests.kernels.conformance import test_real_sizes as real
from tests.kernels.conformance import test_recurrent as recurrent
from tests.kernels.conformance import test_rowwise as rowwise
from tests.kernels.conformance import test_sampling as sampling
from tests.kernels.conformance.back_ends import Compiled, compare
from tests.kernels.triton.aot import defined_kernels

FOR_BOTH = [
    partial(real.test_linear_with_many_inputs, name="int4-ours", tokens=70),
    partial(real.test_prefill_after_a_long_prefix, name="llama"),
]
FOR_SM_90 = [
    partial(real.test_linear_with_many_inputs, name="int4-ours", tokens=2),
    partial(matrices.test_lookup, name="int8-ours"),
    partial(real.test_experts, name="dense", tokens=2, inputs=5120),
    partial(real.test_experts, name="dense", tokens=17, inputs=256),
    partial(real.test_routing_among_128_experts, aligned=True),
    partial(real.test_lora, aligned=True),
    partial(real.test_decode_in_a_padded_graph, name="smollm", rows=64),
    partial(real.test_add_norm, width=4096, centered=False, aligned=True),
    partial(real.test_activate_and_gather, aligned=True),
    rowwise.test_sigmoid_gate,
    partial(rowwise.test_a_norm_in_two_slices, width=1100),
    partial(latent.test_heads_and_their_sizes, heads=20, size=40, rotary=6),
    real.test_tokens_and_angles_of_a_prompt,
    partial(real.test_draws_reach_the_whole_vocabulary, vocabulary=32_000),
    partial(sampling.test_sample, vocabulary=9001),
    partial(real.test_penalties_and_masks, vocabulary=50_257),
    sampling.test_write_tokens,
    recurrent.test_every_recurrent_kernel_briefly,
    partial(encoder.test_segments_of_several_tiles, lengths=[130, 3]),
    partial(encoder.test_rope, heads=3, size=32, pairs=16, stride=16),
    partial(encoder.test_pool, maximum=False),
]


def kernels_executed(back_end, tests):
    names = set()

    def conforms(*arguments, **options):  # `launched` holds only the last comparison's kernels
        compare(back_end, *arguments, **options)
        names.update(kernel.name for kernel in back_end.device.launched)

    for test in tests:
        test(conforms)
    return names


def test_every_kernel_agrees_with_the_reference_on_sm_90():
    assert kernels_executed(Compiled(90, torch.bfloat16), FOR_BOTH + FOR_SM_90) == defined_kernels()


def test_the_kernels_whose_tiles_differ_agree_on_sm_80():
    assert kernels_executed(Compiled(80, torch.float16), FOR_BOTH) >= {"_multiply", "_attend"}
