"""RoPE scalings against transformers, past the length that the model was trained on."""

import pytest

from tests.models.compare import MOVED, TOLERANCE, distance, error_of, prompt, resaved, serve
from tests.support.runner import Driver
from tests.support.tiny import oracle_logprobs

TRAINED = {"original_max_position_embeddings": 16}
LONGROPE = {
    "short_factor": [1.0 + i / 10 for i in range(8)],
    "long_factor": [1.5 + i for i in range(8)],
}
FIXED = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 0.5,
        "high_freq_factor": 4.0,
    }
    | TRAINED,
    "yarn": {"rope_type": "yarn", "factor": 32.0} | TRAINED,
    "yarn-tuned": {"rope_type": "yarn", "factor": 32.0, "beta_fast": 2.0, "beta_slow": 0.1}
    | {"mscale": 1.0, "mscale_all_dim": 0.5, "truncate": False}
    | TRAINED,
}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
OLD = ("rope_parameters",)


def scaled(tiny, scaling, **changes):
    return tiny("llama", rope_parameters={"rope_theta": 500.0} | scaling, **changes)


def phi3(tiny):
    return tiny("phi3", rope_parameters={"rope_type": "longrope"} | LONGROPE, **TRAINED)


@pytest.mark.parametrize("name", FIXED)
def test_fixed_tables_in_both_spellings(tiny, tmp_path, name):
    folder, oracle = scaled(tiny, FIXED[name])
    assert error_of(folder, oracle, kernels="auto") < TOLERANCE

    old = {"type" if key == "rope_type" else key: value for key, value in FIXED[name].items()}
    resaved(folder, tmp_path, {"rope_scaling": old, "rope_theta": 500.0}, OLD)
    assert error_of(tmp_path, oracle) < TOLERANCE
    resaved(folder, tmp_path, {"rope_scaling": None, "rope_theta": 500.0}, OLD)
    assert error_of(tmp_path, oracle) > MOVED


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_longrope_gives_each_row_of_a_batch_its_own_table(tiny, kernels):
    assert error_of(*phi3(tiny), (37, 5, 17), kernels=kernels) < TOLERANCE


@pytest.mark.parametrize("name", ["su", "yarn", "longrope"])
def test_longrope_under_its_older_names(tiny, tmp_path, name):
    folder, oracle = phi3(tiny)
    resaved(folder, tmp_path, {"rope_scaling": {"type": name} | LONGROPE}, OLD)
    assert error_of(tmp_path, oracle) < TOLERANCE


@pytest.mark.parametrize("kernels", ["reference", "auto"])
def test_dynamic_keeps_the_table_of_the_prompts_length(tiny, kernels):
    folder, _ = scaled(tiny, DYNAMIC, max_position_embeddings=16)
    prompts = [prompt(40), prompt(14)]  # the second grows past 16 on the unscaled table
    long, short = serve(folder, prompts, 6, kernels=kernels)

    theta = 500.0 * (4.0 * 40 / 16 - 3.0) ** (16 / 14)
    assert distance(scaled(tiny, {"rope_theta": theta})[1], prompts[:1], [long]) < TOLERANCE
    assert distance(scaled(tiny, {})[1], prompts[1:], [short]) < TOLERANCE


def test_dynamic_is_that_of_transformers_over_the_prompt(tiny):
    folder, oracle = scaled(tiny, DYNAMIC, max_position_embeddings=16)
    ids = prompt(40)
    [out] = serve(folder, [ids], 1)
    expected = oracle_logprobs(oracle, ids)[range(40), ids[1:] + out.tokens]
    assert out.prompt_logprobs + out.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)


def test_a_reused_slot_returns_to_the_short_table(tiny):
    driver = Driver(phi3(tiny)[0], kernels="reference")
    before = driver.generate([prompt(5)], 3)
    driver.generate([prompt(30)], 1)
    assert driver.generate([prompt(5)], 3) == before
    assert driver.capabilities.rope_fixed_until == 16


def test_the_flags_replace_the_configs_scaling(tiny):
    _, oracle = scaled(tiny, FIXED["linear"])
    assert error_of(scaled(tiny, {})[0], oracle, rope_factor=4.0) < TOLERANCE
    yarn, _ = scaled(tiny, FIXED["yarn"])
    assert error_of(yarn, oracle, rope_scaling="linear", rope_factor=4.0) < TOLERANCE


def test_the_flags_lengthen_the_context(tiny):
    driver = Driver(scaled(tiny, {})[0], kernels="reference", rope_scaling="dynamic", rope_factor=2)
    assert (driver.capabilities.max_length, driver.capabilities.rope_fixed_until) == (1024, 512)
