"""What the compiled sampler reads, and what experts launch: counts that stand in for timings."""

from collections import Counter

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.conformance.back_ends import Compiled, compare
from tests.kernels.conformance.test_sampling import FP32, sample
from tests.support.ptx.global_memory import READ, GlobalMemory
from tests.support.random_llama import llama, write_model
from tests.support.runner import Driver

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


@pytest.mark.parametrize(("tokens", "groupings"), [(16, 0), (17, 1)])
def test_a_layer_groups_its_tokens_by_expert_at_most_once(tmp_path, tokens, groupings):
    experts = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
    folder = write_model(tmp_path, llama(64, 128, 1, 2, 1, 256, **experts))
    ops = (back_end := Compiled(90, torch.bfloat16))(None)
    ops.runtime.graph_batch_sizes = ()  # a graph would pad the step to 32 tokens
    driver = Driver(folder, ops=ops, max_batch_total_tokens=128)
    back_end.device.launched.clear()
    driver.generate([range(5, 5 + tokens)], 1)
    launched = Counter(kernel.name for kernel in back_end.device.launched)
    assert (launched["_route"], launched["_group"], launched["_multiply"]) == (1, groupings, 2)
