"""Each kind of drafter on the other back ends, with adapters, and in a server of two shards."""

import json
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer

from tests.shard.speculation.drafting import FLAGS, PLAIN, drafting
from tests.shard.speculation.heads import (
    CYCLE,
    Mtp,
    counting_llama,
    counting_medusa,
    write_medusa,
)
from tests.support.adapters import choose, load_adapters, write_random
from tests.support.ranks import sharded
from tests.support.runner import Driver, SchedulerLoop
from tests.support.server import serve, wait_for
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.protocol.request import LogprobOptions, Request, SamplingParams

KINDS = ("draft model", "medusa", "mtp")
SAMPLING = SamplingParams(temperature=1, seed=4, repetition_penalty=1.1, logit_bias=((12, 1.0),))


def build(folder, kind, num_layers=2, strength=1.0):
    """A model that counts, and the flags that give it a drafter that is right."""
    if kind == "mtp":
        layer_types = ["linear_attention", "full_attention"] * (num_layers // 2)
        changes = {"num_hidden_layers": num_layers, "layer_types": layer_types}
        return Mtp(folder, "qwen3_5", counts=True, strength=strength, **changes).folder, {}
    model = counting_llama(folder / "model", strength, num_hidden_layers=num_layers)
    if kind == "medusa":
        draft = write_medusa(folder / "heads", model, counting_medusa(own_heads=False))
    else:
        draft = str(counting_llama(folder / "draft", strength, num_hidden_layers=1, seed=1))
    return model, {"draft_model": draft}


@pytest.fixture(scope="module", params=KINDS)
def built(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("drafted"), request.param)


def answers(driver, new_tokens=24, adapter_slot=-1, **limits):
    loop, options = SchedulerLoop(driver, **limits), LogprobOptions(raw_logprobs=True)
    request = partial(Request, max_new_tokens=new_tokens, logprob_options=options)
    outs = [
        loop.add(request(prompt=CYCLE[:12], sampling=SAMPLING), adapter_slot),
        loop.add(request(prompt=CYCLE[20:22])),
    ]
    loop.finish()
    return outs


def assert_close(outs, expected):
    for out, alone in zip(outs, expected, strict=True):
        assert (out.error, out.tokens) == (None, alone.tokens)
        assert out.logprobs == pytest.approx(alone.logprobs, abs=1e-4)


def reference_answers(folder, new_tokens=24):
    return answers(Driver(folder, **FLAGS | {"kernels": "reference", "speculate": 0}), new_tokens)


def test_on_the_reference_kernels(built):
    folder, flags = built
    driver = drafting(folder, kernels="reference", **flags)
    assert_close(answers(driver), reference_answers(folder))
    assert driver.num_accepted_drafts > 15


def test_on_two_ranks_which_split_the_vocabulary_unless_it_needs_the_head(built):
    folder, flags = built
    expected = reference_answers(folder)
    with sharded(2) as workers:
        driver = drafting(folder, kernels="reference", **flags)
        assert_close(answers(driver), expected)
    assert driver.num_accepted_drafts > 15
    assert workers[0].models[1].has_head == bool(driver.load.draft_spec)


def test_medusa_heads_with_matrices_of_their_own_let_the_vocabulary_be_split(tmp_path):
    folder = counting_llama(tmp_path / "model")
    heads = write_medusa(tmp_path / "heads", folder, counting_medusa(own_heads=True))
    expected = reference_answers(folder)
    with sharded(2) as workers:
        driver = drafting(folder, kernels="reference", draft_model=heads)
        assert_close(answers(driver), expected)
    assert driver.num_accepted_drafts > 15 and workers[0].models[1].has_head


@pytest.mark.skipif(torch.cuda.is_available(), reason="it replaces torch.cuda")
def test_with_graphs_and_streams_on_the_cuda_stand_in(built):
    pytest.importorskip("triton")
    from tests.support.cuda import FakeCuda
    from tests.support.cuda.ops import QuickOps

    folder, flags = built
    expected = reference_answers(folder)
    sizes = {"max_batch_size": 2, "max_active_adapters": 1, "max_batch_prefill_tokens": 16}
    with FakeCuda() as cuda:
        ops, on_host = QuickOps(cuda, (2,)), ReferenceOps()
        for name in ("causal_conv", "linear_attention", "sigmoid_gate", "add"):
            setattr(ops, name, partial(cuda.launch, getattr(on_host, name)))
        driver = drafting(folder, ops=ops, speculate=3, **sizes | flags)
        outs = answers(driver)
        assert cuda.replays and driver.num_planned_ahead and driver.num_accepted_drafts > 15
    assert_close(outs, expected)


@pytest.mark.slow
def test_on_the_triton_kernels(built):
    pytest.importorskip("triton")
    folder, flags = built
    device = "cuda" if torch.cuda.is_available() else "cpu"
    driver = drafting(folder, kernels="triton", device=device, speculate=2, **flags)
    assert_close(answers(driver, 7), reference_answers(folder, 7))
    assert driver.num_accepted_drafts > 3


def test_with_an_adapter(built, tmp_path):
    folder, flags = built
    driver = drafting(folder, allow_adapters_from=(str(tmp_path),), **flags)
    adapter = write_random(tmp_path / "adapter", json.loads((folder / "config.json").read_text()))
    [slot] = load_adapters(driver, [choose(adapter)])
    outs = answers(driver, adapter_slot=slot)
    assert driver.num_accepted_drafts
    assert outs == answers(driver, adapter_slot=slot, **PLAIN) != answers(driver, **PLAIN)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_in_a_server_of_two_shards_that_restart(tmp_path, kind):
    """With this many layers the real policy drafts. The answer is too short for an n-gram."""
    folder, flags = build(tmp_path, kind, num_layers=16, strength=2)
    words = ["--draft-model", flags["draft_model"]] if flags else []
    body = {"prompt": CYCLE[:3], "max_tokens": 40, "temperature": 0}
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).decode(CYCLE[3:43])
    with serve(folder, "--num-shard", 2, "--device", "cpu", "--dtype", "float32", *words) as server:
        for restarts in range(2):
            if restarts:
                server.shards()[0].kill()
                wait_for(lambda: "The shards are back" in server.log)
            [choice] = server.post("/v1/completions", body).json["choices"]
            assert choice["text"] == expected
            assert server.metrics()["tgi_speculation_accepted_tokens"] > 25 * (restarts + 1)
