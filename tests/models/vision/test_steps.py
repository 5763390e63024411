"""Images from a request to the logits, under the real scheduler, against transformers."""

import pytest
import torch

from tests.models.compare import MOVED, TOLERANCE, start
from tests.models.vision.prompts import distance, image_prompt, text
from tests.support.ranks import sharded
from tests.support.runner import SchedulerLoop
from tests.support.tiny_vision import IMAGE_TOKEN_ID, TINY, random_pixels
from tgi_py.kernels.cpu import encoder
from tgi_py.protocol.request import LogprobOptions, SamplingParams

# Between them: separators; M-RoPE in sections, and interleaved with deepstack; images that see
# themselves in all layers, and in window layers; per-layer inputs; a prefix LM.
QUICK = ("idefics3", "qwen2_vl", "qwen3_vl", "gemma3", "gemma4", "gemma4_clipped", "paligemma")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in TINY]
SCORED = LogprobOptions(top_n=5, prompt_logprobs=True, raw_logprobs=True)


class Served:
    """A tiny model in a worker, beside the transformers model that wrote it."""

    def __init__(self, tiny_vision, name, **flags):
        folder, self.oracle = tiny_vision(name)
        self.name = name
        self.driver = start(folder, **{"max_total_tokens": 256} | flags)
        self.block = self.driver.capabilities.block_size

    def image(self, seed=0, shape=None):
        return random_pixels(self.name, seed, shape)

    def prompt(self, *parts):
        return image_prompt(self.driver.model.vision, *parts)

    def loop(self, **limits):
        return SchedulerLoop(self.driver, **limits)

    def run(self, loop, *prompts, **fields):
        outs = [loop.add(prompt.request(**fields)) for prompt in prompts]
        loop.finish()
        return outs

    def check(self, prompts, outs, tolerance=TOLERANCE):
        for prompt, out in zip(prompts, outs, strict=True):
            assert distance(self.oracle, self.name, prompt, out) < tolerance

    def chunk(self, *prompts):
        """A small budget for a step: just more than the tokens that may not be parted."""
        if self.name == "paligemma":
            return max(len(prompt.ids) for prompt in prompts) + len(prompts)
        spans = [image.span for prompt in prompts for image in prompt.images]
        longest = max(span.end - span.start for span in spans)
        return max(7, longest + len(prompts)) if self.name.startswith("gemma") else 7


@pytest.fixture(scope="module")
def served(tiny_vision):
    made = {}

    def get(name):
        if name not in made:
            made[name] = Served(tiny_vision, name)
        return made[name]

    return get


@pytest.mark.parametrize("name", NAMES)
def test_alone_with_every_prompt_token_scored(served, name):
    model = served(name)
    prompt = model.prompt(text(5), model.image(0), text(3), model.image(1), text(4))
    model.check([prompt], model.run(model.loop(), prompt, logprob_options=SCORED))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4"])
def test_on_two_shards_which_split_the_vocabulary(tiny_vision, name):
    with sharded(2):
        model = Served(tiny_vision, name)
        prompt = model.prompt(text(5), model.image(0), text(3))
        model.check([prompt], model.run(model.loop(), prompt, logprob_options=SCORED))


@pytest.mark.parametrize("name", NAMES)
def test_in_small_chunks_beside_text(served, name):
    model = served(name)
    wide = (1, 48, 24) if name.startswith(("qwen", "gemma4")) else None
    prompts = [
        model.prompt(text(3)),
        model.prompt(model.image(0), text(9), model.image(1, wide), text(2)),
        model.prompt(text(11), model.image(2)),
    ]
    loop = model.loop(max_step_tokens=model.chunk(*prompts))
    model.check(prompts, model.run(loop, *prompts, new_tokens=12))


@pytest.mark.parametrize("name", NAMES)
def test_two_images_of_one_size_share_no_kv_and_a_second_turn_encodes_nothing(served, name):
    model, loop = served(name), served(name).loop()
    driver, before, after = model.driver, text(model.block - 2), text(model.block + 1)
    first, other = (model.prompt(before, model.image(seed), after) for seed in (0, 1))
    encodes, cached = driver.num_encodes, driver.num_cached_tokens
    outs = model.run(loop, first) + model.run(loop, other)
    assert (driver.num_encodes - encodes, driver.num_cached_tokens - cached) == (2, 0)
    model.check([first, other], outs)
    assert distance(model.oracle, name, first, outs[1]) > MOVED

    turn = model.prompt(before, model.image(0), after + outs[0].tokens + text(3))
    model.check([turn], model.run(loop, turn))
    assert driver.num_encodes - encodes == 2
    # All of a prefix LM's prompt sees the new turn, so none of its KV can be kept.
    assert (driver.num_cached_tokens > cached) == (name != "paligemma")


@pytest.mark.parametrize("name", NAMES)
def test_a_prefix_hit_that_ends_inside_an_image(served, name):
    model, loop = served(name), served(name).loop()
    size = len(model.prompt(model.image()).ids)
    before = text(-(size - 2) % model.block)  # so that the image's last 2 tokens open a block
    first = model.prompt(before, model.image(), text(5))
    second = first if name == "paligemma" else model.prompt(before, model.image(), text(6))
    cached = model.driver.num_cached_tokens
    outs = model.run(loop, first) + model.run(loop, second)
    if not name.startswith("qwen3_5"):  # which resumes only where it took a snapshot
        assert model.driver.num_cached_tokens - cached == first.images[0].span.end - 2
    model.check([first, second], outs)


@pytest.mark.parametrize("name", NAMES)
def test_preempted(served, name):
    """Each prompt ends just short of a block's end, and the pool has one spare block for two."""
    model = served(name)
    size = len(model.prompt(model.image()).ids)
    rest = text(-(size + 4) % model.block + model.block)
    prompts = [model.prompt(text(2), model.image(seed), rest) for seed in (0, 1)]
    loop = model.loop(blocks=2 * (len(prompts[0].ids) // model.block + 1) + 1)
    for seed in (0, 1):  # so that both start in one step
        model.run(loop, model.prompt(model.image(seed)), new_tokens=1)
    preemptions = model.driver.num_preemptions
    outs = model.run(loop, *prompts, new_tokens=6)
    assert model.driver.num_preemptions > preemptions
    model.check(prompts, outs)


@pytest.mark.parametrize("name", NAMES)
def test_after_the_shards_have_died(served, name):
    model, loop = served(name), served(name).loop()
    prompt, encodes = model.prompt(text(4), model.image(), text(3)), model.driver.num_encodes
    out = loop.add(prompt.request(new_tokens=6))
    while len(out.tokens) < 3:
        loop.step()
    assert loop.crash() is None
    loop.finish()
    assert model.driver.num_encodes - encodes == 2
    model.check([prompt], [out])


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4_clipped"])
def test_an_image_token_outside_a_span_is_text(served, name):
    model = served(name)
    typed = [IMAGE_TOKEN_ID] * 2
    prompts = [model.prompt(typed, text(2), model.image(), text(1), typed), model.prompt(typed)]
    sampling = SamplingParams(logit_bias=((IMAGE_TOKEN_ID, 100.0),))
    outs = model.run(model.loop(), *prompts, sampling=sampling)
    assert outs[0].tokens == [IMAGE_TOKEN_ID] * 4
    model.check(prompts, outs)


def test_a_prefix_hit_that_covers_an_image_needs_no_encoding(served):
    model = served("idefics3")
    one_image = 13 * model.driver.capabilities.image_token_bytes
    loop, encodes = model.loop(image_cache_bytes=one_image), model.driver.num_encodes
    first, other = (model.prompt(model.image(seed), text(model.block)) for seed in (0, 1))
    outs = [out for prompt in (first, other, first) for out in model.run(loop, prompt)]
    assert list(model.driver.worker.image_cache.by_digest) == [model.image(1).digest]
    assert model.driver.num_encodes - encodes == 2
    model.check([first, other, first], outs)


def test_the_cache_keeps_its_bound_while_more_images_arrive_than_fit(served):
    model = served("qwen3_vl")
    limit = 2 * 15 * model.driver.capabilities.image_token_bytes
    loop = model.loop(image_cache_bytes=limit, max_step_tokens=5)
    prompts = [model.prompt(model.image(i), text(2), model.image(i + 1)) for i in (0, 2, 1, 4)]
    outs = [loop.add(prompt.request(new_tokens=2)) for prompt in prompts]
    (cached := model.driver.worker.image_cache.by_digest).clear()  # of earlier tests' images
    while loop.step():
        assert sum(features.nbytes for features in cached.values()) <= limit
    model.check(prompts, outs)


def test_drafts_take_their_rope_positions_after_an_image(tiny_vision):
    model = Served(tiny_vision, "qwen2_vl", speculate=3)
    prompt = model.prompt(text(2), model.image(), text(3))
    sampling = SamplingParams(logit_bias=((9, 100.0),))
    outs = model.run(model.loop(), prompt, new_tokens=16, sampling=sampling)
    assert model.driver.num_accepted_drafts
    model.check([prompt], outs)


def test_no_image_token_is_drafted(tiny_vision):
    model = Served(tiny_vision, "qwen2_vl", speculate=3)
    sampling = SamplingParams(logit_bias=((IMAGE_TOKEN_ID, 100.0),))
    model.run(model.loop(), model.prompt(model.image(), text(1)), new_tokens=12, sampling=sampling)
    assert model.driver.num_accepted_drafts == 0
    model.run(model.loop(), model.prompt(text(1)), new_tokens=12, sampling=sampling)
    assert model.driver.num_accepted_drafts > 0  # with no image, it is a token like any other


@pytest.mark.parametrize("name", NAMES)
def test_the_cpu_kernels_give_the_same_bits_in_any_batch(tiny_vision, name):
    model = Served(tiny_vision, name, kernels="auto", device="cpu")
    prompt = model.prompt(text(model.block - 2), model.image(0), text(3), model.image(1), text(2))
    [alone] = model.run(model.loop(), prompt)
    model.check([prompt], [alone])
    others = model.prompt(text(3)), model.prompt(model.image(2), text(2))
    loop = model.loop(max_step_tokens=model.chunk(prompt, *others))
    *_, batched = model.run(loop, *others, prompt)
    [cached] = model.run(loop, prompt)
    assert alone == batched == cached


@pytest.mark.parametrize(
    "name", ["qwen3_vl", *(pytest.param(name, marks=pytest.mark.slow) for name in QUICK[3:])]
)
def test_the_triton_kernels(tiny_vision, name):
    pytest.importorskip("triton")
    from tests.kernels.conformance.back_ends import triton

    ops = triton(torch.float32, "cuda:0" if torch.cuda.is_available() else "cpu")(None)
    model = Served(tiny_vision, name, ops=ops)
    small = (1, 8, 24) if name.startswith("qwen") else None
    prompt = model.prompt(text(3), model.image(0, small), text(4))
    model.check([prompt], model.run(model.loop(), prompt, new_tokens=2))


def test_the_start_compiles_the_towers_kernels(tiny_vision, monkeypatch):
    """Otherwise the first image would pause every stream for the compiler."""
    units, load = [], encoder.load
    monkeypatch.setattr(encoder, "load", lambda unit, cpu: units.append(unit) or load(unit, cpu))
    Served(tiny_vision, "idefics3", kernels="auto", device="cpu")
    assert encoder.ENCODER_UNIT in units
