"""Split models against transformers. Ranks are threads here; tests of the server use gloo."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from msgspec.structs import replace

from tests.models.compare import TOLERANCE, error_of, prompt, serve
from tests.models.rows.table import ROWS
from tests.models.test_quantised import as_gptq
from tgi_py.models import load
from tgi_py.models.load import load_model

NINE_HEADS = {"hidden_size": 144, "num_attention_heads": 9, "num_key_value_heads": 3}


class Ranks:
    """Several shards of a model, which pass for a whole one."""

    paged = False  # so that no adapter banks are made

    def __init__(self, whole, count):
        self.models = [
            load_model(replace(whole, rank=rank, world_size=count), lambda progress: None)
            for rank in range(count)
        ]
        barrier, parts = Barrier(count, timeout=120), [None] * count
        for rank, model in enumerate(self.models):

            def all_reduce(x, rank=rank):
                assert x.is_contiguous()
                parts[rank] = x.clone()
                barrier.wait()
                x.copy_(sum(parts))
                barrier.wait()

            model.ops.all_reduce = all_reduce

    def __getattr__(self, name):
        if name not in ("reserve", "allocate_cache", "copy_state", "admit", "forward"):
            return getattr(self.models[0], name)

        def on_every_rank(*arguments):
            with ThreadPoolExecutor(len(self.models)) as pool:
                list(pool.map(lambda model: getattr(model, name)(*arguments), self.models))

        return on_every_rank


@pytest.fixture
def split(monkeypatch):
    """After split(n), models load as n ranks. It returns the list that they are added to."""

    def into(count):
        loaded = []

        def load_ranks(whole, report):
            loaded.append(Ranks(whole, count))
            return loaded[-1]

        monkeypatch.setattr(load, "load_model", load_ranks)
        return loaded

    return into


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
    assert second.weight_bytes == size("proj") // 2 + size("norm", "embed")
    assert first.weight_bytes == second.weight_bytes + size("lm_head")
    assert first.block_bytes == 2 * 2 * first.ops.block_size * 16 * 4  # one KV head of the two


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
