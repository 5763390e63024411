"""What `doctor` and a start count for one sequence: windows, states and latents."""

import json

import pytest

from tgi_py.front.startup.memory_check import MemoryCheck
from tgi_py.settings import Settings
from tgi_py.specs import spec_from_config
from tgi_py.specs.caches import StateSpec
from tgi_py.system.devices import Gpu

KIB = 1 << 10


def needed(shared, name, num_tokens, **flags):
    """In bfloat16, on a GPU."""
    config = json.loads((shared / "data" / "configs" / f"{name}.json").read_text())
    settings = Settings(max_total_tokens=num_tokens, max_batch_prefill_tokens=512, **flags)
    return (
        MemoryCheck(
            settings=settings,
            config=config,
            spec=spec_from_config(config, settings),
            checkpoint_bytes=0,
            stored_dtype="bfloat16",
            gpus=(Gpu("H100", 80 << 30, (9, 0)),),
            num_shards=1,
            num_local_shards=1,
        )
        .estimate()
        .needed
    )


@pytest.mark.parametrize(
    ("name", "kib_per_token"),
    [
        ("gemma3", 10 * 2 * 16 * 128 * 2 / KIB),  # 10 of its 62 layers have no window
        ("Qwen--Qwen3.5-27B", 16 * 2 * 4 * 256 * 2 / KIB),  # 16 of 64 attend
        ("deepseek-ai--DeepSeek-R1", 61 * (512 + 64) * 2 / KIB),  # a latent and a rotary key
    ],
)
def test_a_long_context_costs_only_what_its_layers_keep(shared, name, kib_per_token):
    growth = needed(shared, name, 32_768) - needed(shared, name, 16_384)
    assert growth == 16_384 * kib_per_token * KIB


def test_a_recurrent_state_counts_however_short_the_sequence(shared, monkeypatch):
    with_state = needed(shared, "Qwen--Qwen3.5-27B", 64)
    monkeypatch.setattr(StateSpec, "nbytes", 0)
    matrices = 48 * 48 * 128 * 128 * 4  # layers, heads, key size, value size, fp32
    assert matrices < with_state - needed(shared, "Qwen--Qwen3.5-27B", 64) < 1.3 * matrices


def test_the_states_that_a_flag_asks_for_count(shared):
    sizes = [needed(shared, "Qwen--Qwen3.5-27B", 64, state_cache_size=n) for n in (None, 11)]
    assert (sizes[1] - sizes[0]) // 10 >> 20 == 183  # MiB
