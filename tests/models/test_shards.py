"""Split models against transformers. Ranks are threads here; tests of the server use gloo."""

from contextlib import ExitStack

import pytest

from tests.models.compare import TOLERANCE, error_of, prompt, serve
from tests.models.rows.table import ROWS
from tests.models.test_quantised import as_gptq
from tests.support.ranks import sharded

NINE_HEADS = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}


@pytest.fixture
def split():
    """After split(n), each `Driver` has n ranks. It returns the list of their workers."""
    with ExitStack() as exits:
        yield lambda count: exits.enter_context(sharded(count))


@pytest.mark.parametrize("row", ROWS)
def test_every_family_on_three_uneven_shards(tiny, split, row):
    family, changes, _ = ROWS[row]
    split(3)
    assert error_of(*tiny(family, **changes), (15,), 2) < TOLERANCE


@pytest.mark.parametrize("count", [2, 4, 9])
def test_nine_heads_and_three_kv_heads(tiny, split, count):
    split(count)
    assert error_of(*tiny("llama", **NINE_HEADS), (15,), 2) < TOLERANCE


def test_each_rank_holds_only_its_slice(tiny, split):
    folder, oracle = tiny("llama")
    loaded = split(2)
    serve(folder, [prompt(3)], 1)

    def size(*words):
        return sum(
            p.nbytes for name, p in oracle.named_parameters() if any(w in name for w in words)
        )

    first, second = loaded[0].models
    half = size("proj", "embed", "lm_head") // 2
    assert first.weight_bytes == second.weight_bytes == half + size("norm")
    assert first.cache_costs.token_bytes == 2 * 2 * 16 * 4  # one KV head of the two


@pytest.mark.parametrize("scheme", ["int4", "eetq", "bitsandbytes-nf4"])
def test_quantised_shards_agree_with_the_whole(tiny, split, scheme):
    """Heads of 16 cannot be cut on whole groups here, and the MLP can."""
    folder, _ = tiny("llama", **NINE_HEADS)
    [whole] = serve(folder, [prompt(15)], 1, quantize=scheme)
    split(2)
    [halves] = serve(folder, [prompt(15)], 1, quantize=scheme)
    assert halves.prompt_logprobs == pytest.approx(whole.prompt_logprobs, abs=TOLERANCE)


@pytest.mark.parametrize("family", ["mixtral", "bloom"])
def test_a_gptq_checkpoint_with_act_order(tiny, split, tmp_path, family):
    folder, oracle = as_gptq(tiny(family)[0], tmp_path, transposed=False)
    split(3)
    assert error_of(folder, oracle, (15,), 2) < TOLERANCE
