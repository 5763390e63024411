"""Each fuzz target on its seeds, on the inputs that once failed, and on seeded mutations."""

import random

import pytest

from tests.fuzz.targets import KEPT, NAMES, load

NUM_MUTATIONS = {
    "notations": 100,
    "gguf_models": 100,
    "bodies": 400,
    "pooling_bodies": 150,
    "image_bodies": 200,
}


@pytest.fixture(params=NAMES)
def name(request):
    yield request.param
    getattr(load(request.param), "close", lambda: None)()


def test_a_parser_takes_or_cleanly_refuses_every_input(name):
    target, rng = load(name), random.Random(0)
    seeds = target.seeds()
    inputs = [*seeds, *(path.read_bytes() for path in sorted(KEPT.glob(f"{name}/*")))]
    for _ in range(NUM_MUTATIONS.get(name, 2000)):
        inputs.append(target.mutate(rng.choice(seeds if rng.random() < 0.5 else inputs), rng))
    for data in inputs:
        try:
            target.check(data)
        except BaseException as error:
            error.add_note(f"The input was {data!r}")
            raise
