"""What the compiled sampler reads, and what experts launch: counts that stand in for timings."""

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.conformance.back_ends import Compiled, compare
from tests.kernels.conformance.rig import Rig
from tests.kernels.conformance.test_sampling import FP32, sample
from tests.support.ptx.global_memory import READ, GlobalMemory

VOCABULARY = 128_256


@pytest.mark.parametrize(
    ("spread", "fields", "max_passes"),
    [
        (4, {"top_p": 0.8}, 6),
        (4, {"top_k": 50}, 6),
        (4, {"top_k": 50, "top_p": 0.8}, 9),
        (1, {"top_k": 30_000}, 12),  # more survivors than a block holds
    ],
    ids=str,
)
def test_truncation_reads_the_logits_only_a_few_times(monkeypatch, spread, fields, max_passes):
    check, span, bytes_read = GlobalMemory.check, [], []

    def counting(self, cohort, text, kind, addresses, active, size):
        if kind == READ:
            inside = (addresses >= span[0]) & (addresses < span[0] + 4 * VOCABULARY)
            bytes_read.append(size * int((inside & active).sum()))
        return check(self, cohort, text, kind, addresses, active, size)

    def case(ops, rig):
        logits = rig.empty(1, VOCABULARY, torch.float32)
        logits.copy_(spread * torch.randn(logits.shape, generator=rig.generator))
        span.append(logits.data_ptr())
        return [*sample(ops, rig, logits, [{"temperature": 1.0, "draw": 0.55} | fields]), logits]

    monkeypatch.setattr(GlobalMemory, "check", counting)
    compare(Compiled(90, torch.bfloat16), case, **FP32)
    assert 3 < sum(bytes_read) / (4 * VOCABULARY) <= max_passes


def test_a_few_tokens_are_not_grouped_by_expert():
    back_end = Compiled(90, torch.bfloat16)
    ops = back_end(None)
    rig = Rig(ops, ops.dtype)
    stack = ops.pack_experts([rig.host(256, 128)] * 8, 8)
    for tokens in (16, 17):
        experts = rig.ints([[1, 5]] * tokens)
        ops.expert_linear(rig.random(tokens, 128), stack, experts, rig.empty(2 * tokens, 256))
    launched = [kernel.name for kernel in back_end.device.launched]
    assert launched == ["_multiply", "_group", "_multiply"]
