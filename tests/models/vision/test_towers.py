"""Every family's tower and projector against transformers, on tiny random checkpoints."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.models.checked import Checked
from tests.models.compare import FLAGS, TOLERANCE, error_of
from tests.models.test_self_check import BACK_ENDS, MARGIN
from tests.support.loading import load_on, prepare_load
from tests.support.tiny_vision import TINY, oracle_features, random_pixels
from tgi_py.errors import InvalidRequest


def tower_of(folder, kernels="reference", **flags):
    load, _ = prepare_load(folder, **FLAGS | {"kernels": kernels} | flags)
    return load_on(load, None).tower


def assert_matches(rows, expected):
    assert expected.std() > 0.1
    torch.testing.assert_close(rows, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("name", TINY)
def test_features_are_those_of_transformers(tiny_vision, caplog, name, kernels):
    folder, oracle = tiny_vision(name)
    tower, pixels = tower_of(folder, kernels), random_pixels(name)
    rows = tower.encode(pixels).finish()
    assert_matches(rows, oracle_features(oracle, name, pixels))
    assert rows.shape == (tower.spec.num_rows(pixels.shape, pixels.layout), tower.spec.width)
    assert "no use for" not in caplog.text


@pytest.mark.parametrize(
    "name",
    [n if n == "qwen2_5_vl" else pytest.param(n, marks=pytest.mark.slow) for n in TINY],
)
def test_on_the_triton_kernels(tiny_vision, name):
    pytest.importorskip("triton")
    folder, oracle = tiny_vision(name)
    pixels = random_pixels(name, shape=(1, 16, 24) if name == "qwen2_5_vl" else None)
    rows = tower_of(folder, "triton").encode(pixels).finish()
    assert_matches(rows.cpu(), oracle_features(oracle, name, pixels))


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("idefics3", (1, 16, 16), ()),
        ("idefics3", (70, 16, 16), ()),  # more than pass through a layer at once
        ("qwen2_5_vl", (1, 8, 8), ()),  # less than a window
        ("qwen2_5_vl", (1, 32, 16), ()),  # whole windows
        ("qwen2_5_vl", (1, 136, 152), ()),
        ("qwen3_vl", (1, 8, 136), ()),
        ("gemma4", (1, 84, 12), ()),
        ("llava_next", (3, 16, 16), (2, 1, 90, 20)),  # padded at the sides
        ("llava_next", (5, 16, 16), (2, 2, 31, 31)),
        ("mistral3", (1, 64, 8), ()),
    ],
)
def test_other_sizes(tiny_vision, name, shape, layout):
    folder, oracle = tiny_vision(name)
    tower, pixels = tower_of(folder, "auto"), random_pixels(name, 1, shape, layout)
    rows = tower.encode(pixels).finish()
    assert_matches(rows, oracle_features(oracle, name, pixels))
    assert len(rows) == tower.spec.num_rows(shape, layout)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("idefics3", (21, 16, 16)),
        ("llava", (19, 16, 16)),
        ("qwen2_5_vl", (1, 72, 88)),
        ("qwen3_vl", (1, 72, 88)),
        ("gemma4_clipped", (1, 72, 84)),
    ],
)
def test_slices_are_bounded_and_change_no_bit(tiny_vision, name, shape):
    """Two jobs take turns, in slices that are smaller than a layer."""
    tower = tower_of(tiny_vision(name)[0], "auto")
    images = [random_pixels(name, seed, shape) for seed in (0, 1)]
    whole, costs = tower.encode(images[0]), []
    while not whole.done:
        costs.append(whole.next_cost)
        whole.advance()
    limit, total = max(costs) / 3, 0
    jobs = [tower.encode(image, limit) for image in images]
    while not jobs[0].done:
        assert jobs[0].next_cost <= limit
        total += jobs[0].next_cost
        for job in jobs:
            job.advance()
    assert total == pytest.approx(sum(costs))
    assert torch.equal(jobs[0].output, whole.output)
    assert torch.equal(jobs[1].output, tower.encode(images[1]).finish())


def test_the_cost_counts_the_multiplications(tiny_vision):
    """Against torch's own count for the reference kernels, with attention within windows."""
    tower = tower_of(tiny_vision("qwen2_5_vl")[0])
    job, total = tower.encode(random_pixels("qwen2_5_vl", shape=(1, 32, 48))), 0
    with FlopCounterMode(display=False) as counter:
        while not job.done:
            total += job.next_cost
            job.advance()
    assert total == counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "shape"), [("idefics3", (1, 16, 32)), ("qwen2_vl", (1, 12, 16)), ("llava_next", None)]
)
def test_pixels_of_a_size_that_the_tower_cannot_take(tiny_vision, name, shape):
    with pytest.raises(InvalidRequest, match="the vision tower takes"):
        tower_of(tiny_vision(name)[0]).encode(random_pixels(name, 0, shape, (1, 1, 9, 9)))


@pytest.mark.parametrize("name", ["idefics3", "llava", "llava_next", "paligemma"])
def test_a_wrappers_text_model_is_that_of_transformers(tiny_vision, name):
    folder, oracle = tiny_vision(name)
    if name == "paligemma":  # without an image, it is Gemma
        oracle.config.text_config.use_bidirectional_attention = False
    assert error_of(folder, oracle) < TOLERANCE


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("name", ["qwen2_5_vl", "gemma4_clipped"])
def test_the_self_check_covers_the_towers_layers(tiny_vision, name, back_end):
    checked = Checked(tiny_vision(name)[0], back_end(), lora=False)
    assert {"rope", "bidirectional_attend"} <= {call.op for call in checked.calls}
    assert 0 < checked.run("rope", "bidirectional_attend", "linear", "norm_heads") < MARGIN
