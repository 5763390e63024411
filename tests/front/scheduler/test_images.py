"""Sequences with images, on a fake shard that checks their KV, their rows and the cache's bound."""

import random

import pytest

from tests.front.scheduler.rig import Rig
from tgi_py.protocol.media import ImagePixels, ImageSpan, PromptImage
from tgi_py.specs.vision.spec import SpanAttention

IMAGE_TOKEN = 999


class ImageRig(Rig):
    """The test says when the tower finishes an image."""

    def __init__(self, **fake):
        super().__init__(**{"image_cache_bytes": 100, "block_size": 4} | fake)
        self.encoded = []

    def ask(self, *parts, new=4, **options):
        """A part is token ids, or an image as (name, tokens)."""
        prompt, images = [], []
        for part in parts:
            if isinstance(part, tuple):
                digest, start = f"{part[0]} {part[1]}".encode(), len(prompt)
                span = ImageSpan(digest=digest, start=start, end=start + part[1])
                pixels = ImagePixels(digest=digest, data=bytes(3), shape=(1, 1, 1))
                images.append(PromptImage(span, pixels))
                part = [IMAGE_TOKEN] * part[1]
            prompt += part
        return self.add(prompt, new, images=tuple(images), **options)

    def encode(self):
        """Finishes one image, if one can be encoded. Returns whether anything has changed."""
        images = self.scheduler.images
        num_waiting, image = len(images), images.next_encode()
        if image:
            list(self.worker.encode_image(images.message(image)))
            images.add(image)
            self.encoded.append(image.span.digest.decode().split()[0])
        return bool(image) or len(images) < num_waiting

    def finish(self):
        while self.tick() | self.encode():
            pass
        assert not len(self.scheduler.images)
        super().finish()


def test_text_does_not_wait_for_an_image():
    rig = ImageRig()
    seeing, plain = rig.ask([1], ("a", 10)), rig.ask([2, 3])
    while rig.tick():
        pass
    assert plain.ended and not seeing.tokens
    rig.finish()
    assert seeing.ended


def test_requests_for_one_image_share_its_encoding_and_keep_their_order():
    rig = ImageRig(slots=1)
    jobs = [rig.ask([index], (name, 10)) for index, name in enumerate("abab")]
    rig.tick()
    while rig.encode():
        pass
    rig.finish()
    assert rig.encoded == ["a", "b"]
    assert [sequence.owner for step in rig.steps for sequence in step.admitted] == jobs


def test_the_least_recently_used_image_is_evicted():
    rig = ImageRig(prefix_caching=False)
    for name in "abacab":
        rig.ask((name, 50), [1])
        rig.finish()
    assert rig.encoded == ["a", "b", "c", "b"]


def test_an_image_outlives_a_cancelled_admit_that_is_still_in_flight():
    rig = ImageRig()
    first = rig.ask(("a", 100), [1])
    rig.tick()
    while rig.encode():
        pass
    rig.in_flight.append(rig.scheduler.plan())
    rig.scheduler.remove(first.sequence)
    rig.ask(("b", 100), [1])
    rig.in_flight.append(rig.scheduler.plan())
    assert not rig.encode()
    rig.finish()
    assert rig.encoded == ["a", "b"]


def test_an_image_that_sees_itself_gets_a_row_of_its_own_rather_than_a_cut():
    rig = ImageRig(max_step_tokens=24, span_attention=SpanAttention.IMAGE)
    rig.ask([1] * 10, ("a", 20), [2] * 9, new=1)
    rig.finish()
    assert [size for step in rig.steps for _, size in step.plan.rows] == [10, 24, 5]


def test_an_image_that_crashes_the_tower_is_blamed_only_once_it_has_been_alone():
    rig = ImageRig()
    running, fatal, later = rig.ask([1], new=200), rig.ask(("a", 9)), rig.ask(("b", 9))
    for num_crashes in range(1, 4):
        while not rig.scheduler.images.encoding or rig.scheduler.images.encoding.owner is not fatal:
            rig.tick()
            rig.scheduler.images.next_encode()
        rig.tick()
        assert bool(rig.scheduler.running) == (num_crashes < 3)
        assert rig.crash() is (fatal if num_crashes == 3 else None)
    rig.finish()
    assert running.ended and later.ended


@pytest.mark.parametrize(
    "attention", [SpanAttention.CAUSAL, SpanAttention.IMAGE, SpanAttention.PROMPT]
)
@pytest.mark.parametrize("seed", range(3))
def test_a_storm_of_arrivals_cancellations_and_crashes(attention, seed):
    rng = random.Random(seed)
    limits = {"slots": 4, "blocks": 30, "max_drafts": 2, "span_attention": attention}
    limits["max_step_tokens"] = 64 if attention is SpanAttention.PROMPT else 24
    limits["window_blocks"] = {8: 30} if seed == 1 else {}
    rig, jobs = ImageRig(image_cache_bytes=45, **limits), []
    for _ in range(400):
        chance = rng.random()
        if chance < 0.15:
            parts = [[1] * rng.choice((1, 6))]
            for _ in range(rng.randrange(3)):
                parts += [(rng.choice("abc"), rng.choice((7, 20))), [2] * rng.randrange(4)]
            jobs.append((rig.ask(*parts, new=rng.randint(1, 30), priority=rng.randrange(2)), parts))
        elif chance < 0.2 and jobs and not (job := jobs[-rng.randint(1, len(jobs))][0]).ended:
            rig.scheduler.remove(job.sequence)
            job.ended = True
        elif chance < 0.21 and (culprit := rig.crash()):
            culprit.ended = True
        elif chance < 0.5:
            rig.encode()
        else:
            rig.tick()
    rig.finish()
    for job, parts in jobs:
        alone = ImageRig(**limits)
        expected = alone.ask(*parts, new=30)
        alone.finish()
        assert job.ended and job.tokens == expected.tokens[: len(job.tokens)]
