import psutil
import pytest

from tests.support.runner import Driver
from tgi_py.errors import Fault
from tgi_py.shard import sizing

MIB = 1 << 20


def test_the_pool_is_touched_only_as_it_is_used(smollm):
    def measure(model):
        before.append(psutil.Process().memory_info().rss)

    before = []
    driver = Driver(smollm, measure, device="cpu")
    driver.generate([[1, 2, 3]], 2)
    assert driver.capabilities.blocks * driver.model.block_bytes > 500 * MIB
    assert psutil.Process().memory_info().rss - before[0] < 200 * MIB


def test_little_memory_shortens_the_context(tiny_llama, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 100_000)
    driver = Driver(tiny_llama, device="cpu")
    can = driver.capabilities
    assert 50_000 < can.blocks * driver.model.block_bytes < 100_000
    assert can.max_length == can.blocks * can.block_size < 512


def test_a_context_that_cannot_fit_is_refused_with_the_flags_to_change(tiny_llama, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 100_000)
    with pytest.raises(Fault, match=r"needs 512 .*--max-total-tokens.*kv-cache-too-small"):
        Driver(tiny_llama, device="cpu", max_total_tokens=512)


def test_the_flags_bound_the_pool_and_the_step(tiny_llama):
    flags = {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 48, "max_batch_size": 3}
    can = Driver(tiny_llama, device="cpu", **flags).capabilities
    assert (can.blocks * can.block_size, can.max_step_tokens, can.slots) == (256, 48, 3)
