"""The front's memory estimate and the shard agree, because one function decides the dtypes."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.models.compare import resaved
from tests.support.loading import load_on, prepare_load
from tgi_py.front.startup import memory_check
from tgi_py.front.startup.resolve import inspect_model
from tgi_py.settings import Settings
from tgi_py.specs import choose_dtypes, estimate_memory
from tgi_py.specs.dtypes import dominant_dtype


def test_the_stored_dtype_is_that_of_most_values_not_most_bytes():
    tensors = [("float32", (2, 3)), ("bfloat16", (4,)), ("bfloat16", (3,)), ("int32", (99,))]
    assert dominant_dtype(tensors) == "bfloat16"


@pytest.mark.parametrize(("flag", "weights"), [(None, "float32"), ("bfloat16", "bfloat16")])
def test_transformers_gets_float32_on_a_cpu_unless_asked(flag, weights):
    assert choose_dtypes(Settings(dtype=flag), "float16", fallback=True).weights == weights


@pytest.mark.parametrize("flags", [{}, {"dtype": "float32"}, {"kv_cache_dtype": "int8"}], ids=str)
def test_the_front_estimates_what_the_shard_allocates(tiny, tmp_path, flags):
    resaved(tiny("llama")[0], tmp_path, tensors=lambda old: {n: t.half() for n, t in old.items()})
    load, _ = prepare_load(
        tmp_path, device="cpu", kernels="reference", max_total_tokens=64, **flags
    )
    model = load_on(load, None)
    token_bytes = model.cache_costs.token_bytes

    estimate = estimate_memory(load.spec, choose_dtypes(load.settings, load.stored_dtype))
    assert (estimate.weights, estimate.kv_per_token) == ((model.weight_bytes,), (token_bytes,))
    needed = asyncio.run(inspect_model(load.settings, AsyncExitStack(), 1, 1)).memory.needed
    assert needed == model.weight_bytes + 64 * token_bytes + memory_check._WORKING_BYTES
