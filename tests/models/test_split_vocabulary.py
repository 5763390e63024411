"""The embedding and the LM head, split across shards by token id, against transformers."""

import asyncio

import pytest
import torch

from tests.models.compare import (
    TOLERANCE,
    distance,
    error_after_prefix_hit_and_preemption,
    error_of,
    prompt,
    resaved,
    serve,
    start,
)
from tests.models.test_quantised import GPTQ, as_gptq, random_gptq
from tests.support.ranks import sharded
from tests.support.tiny import load_oracle
from tgi_py.cli.doctor import examine
from tgi_py.front.startup.preflight import preflight
from tgi_py.models import head
from tgi_py.protocol.request import LogprobOptions
from tgi_py.settings import Settings
from tgi_py.specs.layout import shard_layout

ODD = {"vocab_size": 331}
# The ids on each side of the cuts between three shards.
EDGES = [0, 95, 96, 207, 208, 330]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gemma2", {}),  # tied, with a scaled embedding and a soft cap
        ("phi", {}),  # a bias
        ("opt", {"word_embed_proj_dim": 32}),  # projections in and out
    ],
)
def test_a_vocabulary_that_does_not_divide(tiny, family, changes):
    folder, oracle = tiny(family, **ODD, **changes)
    prompts = [EDGES + prompt(9)]
    with sharded(3) as workers:
        assert distance(oracle, prompts, serve(folder, prompts)) < TOLERANCE
    rows = [(m.embedding.table.outputs, m.head.proj.matrix.outputs) for m in workers[0].models]
    assert rows == [(96, 96), (112, 112), (123, 123)]


def test_scored_prompts_among_others(tiny, monkeypatch):
    """A chunk is scored in several slices, each in several all-gathers. Slots are reused."""
    monkeypatch.setattr(head, "_GATHERED_ROWS", 12)
    folder, oracle = tiny("llama", **ODD)
    prompts, scored = [prompt(n) for n in (3, 100, 1, 20, 40, 2)], [0, 1, 1, 1, 0, 1]
    each = [{"logprob_options": LogprobOptions(top_n=2, prompt_logprobs=bool(s))} for s in scored]
    with sharded(2):
        driver = start(folder)
        outs = driver.generate(prompts, 3, each=each)
        assert error_after_prefix_hit_and_preemption(driver, oracle) < TOLERANCE
    for ids, out, is_scored in zip(prompts, outs, scored, strict=True):
        assert distance(oracle, [ids], [out], is_scored) < TOLERANCE


def test_a_tied_head_that_differs_on_only_one_shard(tiny, tmp_path):
    def with_head(tensors):
        weight = tensors["model.embed_tokens.weight"].clone()
        weight[-40:] *= 2
        return tensors | {"lm_head.weight": weight}

    source, _ = tiny("llama", tie_word_embeddings=True)
    folder = resaved(source, tmp_path / "tied", tensors=with_head)
    oracle = load_oracle(resaved(folder, tmp_path / "untied", {"tie_word_embeddings": False}))
    with sharded(2) as workers:
        assert error_of(folder, oracle, (15,), 2) < TOLERANCE
    assert [m.head.proj.matrix is m.embedding.table for m in workers[0].models] == [True, False]


@pytest.mark.parametrize("tied", [False, True])
def test_quantised_tables_give_one_shards_logprobs(tiny, tied):
    folder, _ = tiny("llama", **ODD, tie_word_embeddings=tied)
    [whole] = serve(folder, [EDGES], quantize="int4")
    with sharded(3) as workers:
        [split] = serve(folder, [EDGES], quantize="int4")
    assert not isinstance(workers[0].models[1].head.proj.matrix.weight, torch.Tensor)
    assert split.tokens == whole.tokens
    assert split.prompt_logprobs == pytest.approx(whole.prompt_logprobs, abs=TOLERANCE)


def test_a_head_that_is_stored_as_gptq(tiny, tmp_path):
    source, _ = tiny("llama", tie_word_embeddings=False)
    stored, values = random_gptq("lm_head", 320, 64)
    packed = {f"lm_head.{name}": tensor for name, tensor in stored.items()}
    dense = {"lm_head.weight": values.T.contiguous()}
    folder = resaved(
        as_gptq(source, tmp_path, transposed=False)[0],
        tmp_path / "gptq_head",
        {"quantization_config": GPTQ | {"lm_head": True}},
        tensors=lambda old: {name: old[name] for name in old.keys() - dense} | packed,
    )
    oracle = resaved(tmp_path / "dense", tmp_path / "dense_head", tensors=lambda old: old | dense)
    with sharded(3):
        assert error_of(folder, load_oracle(oracle), (15,), 2) < TOLERANCE


@pytest.mark.parametrize(("local_shards", "is_split"), [(2, True), (1, False)])
def test_cpu_shards_split_it_only_within_one_host(tiny, local_shards, is_split):
    async def resolve():
        settings = Settings(model_id=str(tiny("llama")[0]), device="cpu")
        model, download = await preflight(settings, 2, local_shards)
        await download.close()
        return model.spec

    layout = shard_layout(asyncio.run(resolve()), 1, 2)
    assert (layout.embedding.outputs, bool(layout.head)) == (160 if is_split else 320, is_split)


def test_doctor_counts_each_table_once_for_a_hosts_shards(tiny):
    def needed(vocab_size):
        folder, _ = tiny("llama", vocab_size=vocab_size, tie_word_embeddings=False)
        settings = Settings(model_id=str(folder), device="cpu", num_shard=2)
        return asyncio.run(examine(settings)).memory_needed

    assert needed(640) - needed(320) == 2 * 320 * 64 * 4
