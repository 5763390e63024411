"""The limits that a shard derives from its flags, device and memory."""

import psutil
import pytest

from tests.support.runner import Driver
from tgi_py.errors import Fault
from tgi_py.shard import sizing

MIB = 1 << 20


def pool_bytes(driver):
    return sum(t.nbytes for cache, _ in driver.model.caches.kv.values() for t in cache.tensors)


def test_the_pool_is_touched_only_as_it_is_used(smollm):
    def measure(model):
        before.append(psutil.Process().memory_info().rss)

    before = []
    driver = Driver(smollm, measure, device="cpu")
    driver.generate([[1, 2, 3]], 2)
    assert pool_bytes(driver) > 500 * MIB
    assert psutil.Process().memory_info().rss - before[0] < 200 * MIB


def test_little_memory_shortens_the_context(tiny_llama, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 100_000)
    driver = Driver(tiny_llama, device="cpu")
    limits = driver.capabilities
    assert 50_000 < pool_bytes(driver) < 100_000
    assert limits.max_length == limits.blocks * limits.block_size < 512


def test_a_context_that_cannot_fit_is_refused_with_the_flags_to_change(tiny_llama, monkeypatch):
    monkeypatch.setattr(sizing, "available_memory", lambda: 100_000)
    with pytest.raises(Fault, match=r"needs 512 .*--max-total-tokens.*kv-cache-too-small"):
        Driver(tiny_llama, device="cpu", max_total_tokens=512)


def test_the_flags_bound_the_pool_and_the_step(tiny_llama):
    flags = {"max_batch_total_tokens": 256, "max_batch_prefill_tokens": 48, "max_batch_size": 3}
    limits = Driver(tiny_llama, device="cpu", **flags).capabilities
    assert (limits.blocks * limits.block_size, limits.max_step_tokens, limits.slots) == (256, 48, 3)


def test_a_cpu_caps_the_prefix_cache_and_gets_a_cpus_step_deadline(driver):
    limits = driver.capabilities
    assert limits.max_cached_blocks * limits.block_size == 32_768
    assert limits.min_weight_bytes_per_second == 5e9
    assert sizing.max_cached_blocks(driver.model, 65_536) * limits.block_size == 65_536
