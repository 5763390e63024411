"""Adapters through a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from tokenizers import Tokenizer

from tests.support.adapters import make_adapter, rewrite, write_random
from tests.support.completions import at_once, body, generate, stream, tokens_of
from tests.support.s3 import s3_server
from tests.support.server import serve
from tests.support.tiny import load_oracle, oracle_logprobs

PROMPT = "Once upon a time there was a small model that counted one, two, three. " * 4


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def s3():
    with s3_server() as s3:
        s3.bucket = s3.new_bucket()
        yield s3


@pytest.fixture(scope="module")
def server(tiny_llama, root, s3, tmp_path_factory):
    flags = ["--threads", 1, "--max-active-adapters", 8, "--adapter-source", "local"]
    flags += ["--allow-adapters-from", f"{root},s3://{s3.bucket}/open"]
    flags += ["--huggingface-hub-cache", tmp_path_factory.mktemp("cache")]
    with serve(tiny_llama, *flags, env=s3.env) as server:
        yield server


@pytest.fixture(scope="module")
def base(tiny_llama):
    return load_oracle(tiny_llama)


@pytest.fixture(scope="module")
def error(tiny_llama):
    """How far the logprobs of an answer to PROMPT are from a model's."""
    ids = Tokenizer.from_file(str(tiny_llama / "tokenizer.json")).encode(PROMPT).ids

    def error(model, answer):
        tokens, logprobs = zip(*answer, strict=True)
        expected = oracle_logprobs(model, [*ids, *tokens])[len(ids) - 1 : -1]
        return (expected[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max()

    return error


def test_cached_prompts_never_cross_adapters_or_versions(server, root, base, error):
    def hits():
        return server.metrics()["tgi_prefix_cache_hit_tokens"]

    assert error(base, generate(server, PROMPT, 8)) < 0.05
    for name, seed in [("one", 1), ("other", 2), ("one", 3)]:
        oracle, before = make_adapter(root / name, base, seed), hits()
        first = generate(server, PROMPT, 8, adapter_id=str(root / name))
        assert error(oracle, first) < 0.05 < error(base, first) / 10
        assert hits() == before
        assert generate(server, PROMPT, 8, adapter_id=str(root / name)) == first
        assert hits() > before


def test_a_bad_adapter_fails_its_own_request_beside_a_stream(server, root, base):
    def poison(old):
        return {name: tensor * torch.nan for name, tensor in old.items()}

    rewrite(write_random(root / "nan", base.config.to_dict()), poison)
    expected, running = generate(server, PROMPT, 300), stream(server, PROMPT, 300)
    events = [next(running)]
    refusals = [(root / "nan", 424, "NaN"), (root / "no", 424, "not found"), ("/srv", 403, "allow")]
    for name, status, reason in refusals:
        reply = server.post("/generate", body(PROMPT, 2, adapter_id=str(name)))
        assert reply.status == status and reason in reply.json["error"]
    assert tokens_of([*events, *running]) == expected
    for stage in ("download_adapter", "load_adapter"):
        assert server.metrics()[f'tgi_request_failure{{err="{stage}"}}'] == 1


def test_a_request_keeps_its_adapter_through_a_shards_death(server, root, base):
    name = str(write_random(root / "kept", base.config.to_dict(), seed=5))
    expected = generate(server, "Hello", 480, adapter_id=name)
    [shard] = server.shards()
    running = stream(server, "Hello", 480, adapter_id=name)
    events = [next(running)]
    shard.kill()
    assert tokens_of([*events, *running]) == expected
    assert generate(server, "Hello", 8, adapter_id=name) == expected[:8]
    assert server.metrics()["tgi_shard_restart_count"] == 1


def test_500_adapters_in_s3_are_served_from_8_slots_without_memory_growth(server, root, base, s3):
    folder = write_random(root / "large", base.config.to_dict(), rank=32, strength=0.02)
    weights = (folder / "adapter_model.safetensors").read_bytes()
    config = json.loads((folder / "adapter_config.json").read_text())

    def upload(i):
        # Adapters are told apart by content, so each gets its own last weight.
        s3.put(
            s3.bucket, f"open/{i}/adapter_model.safetensors", weights[:-4] + i.to_bytes(4, "little")
        )
        scaled = json.dumps(config | {"lora_alpha": 16 + i / 8})
        s3.put(s3.bucket, f"open/{i}/adapter_config.json", scaled)

    def ask(i):
        return tuple(generate(server, "Hello", 2, adapter_id=f"s3://{s3.bucket}/open/{i}"))

    def memory():
        processes = [psutil.Process(server.process.pid), *server.shards()]
        return sum(process.memory_info().rss for process in processes)

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(upload, range(500)))
        answers = list(pool.map(ask, range(150)))
        before = memory()
        answers += pool.map(ask, range(150, 500))
    assert len(set(answers)) == 500
    assert memory() - before < 350 * len(weights) / 4
    assert [ask(0), ask(499)] == [answers[0], answers[499]]


def test_a_peft_repo_as_the_model_on_two_shards(tiny_llama, root, base, error):
    default = make_adapter(root / "default", base, seed=7, use_dora=True)
    rewrite(root / "default", base_model_name_or_path=str(tiny_llama))
    oracles = {str(root / f"r{r}"): make_adapter(root / f"r{r}", base, r, r=r) for r in (2, 8, 20)}
    flags = ["--num-shard", 2, "--max-active-adapters", 2, "--lora-adapters", ",".join(oracles)]
    oracles[None] = default
    with serve(root / "default", *flags) as server:
        names = [*oracles] * 3
        answers = at_once(lambda name: generate(server, PROMPT, 4, adapter_id=name), names)
    for name, answer in zip(names, answers, strict=True):
        assert error(oracles[name], answer) < 0.05
