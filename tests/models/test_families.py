"""Every family against transformers, and each of its traits shown to matter to the comparison."""

import pytest

from tests.models.compare import (
    MOVED,
    TOLERANCE,
    distance,
    error_after_prefix_hit_and_preemption,
    error_of,
    generate_scored,
    prompt,
    start,
)
from tests.models.rows.table import ROWS
from tgi_py.specs import FAMILIES


def test_every_family_has_a_row():
    tested = {FAMILIES[family] for family, _, _ in ROWS.values()}
    # These are in test_spellings, test_own_code and test_qwen_vl.
    others = ("phi-msft", "baichuan", "qwen", "solar", "qwen2_vl", "qwen3_vl", "qwen3_vl_moe")
    assert tested | {FAMILIES[family] for family in others} == set(FAMILIES.values())


# Without a GPU, "auto" is the CPU back end.
@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("row", ROWS)
def test_logprobs_are_those_of_transformers(tiny, row, kernels):
    family, changes, _ = ROWS[row]
    folder, oracle = tiny(family, **changes)
    driver, prompts = start(folder, kernels=kernels), [prompt(37), prompt(3)]
    assert distance(oracle, prompts, generate_scored(driver, prompts)) < TOLERANCE
    assert error_after_prefix_hit_and_preemption(driver, oracle) < TOLERANCE


@pytest.mark.parametrize("row", ROWS)
def test_the_comparison_fails_without_each_trait(tiny, monkeypatch, row):
    family, changes, traits = ROWS[row]
    whole = FAMILIES[family]
    for number, trait in enumerate(traits):
        monkeypatch.setitem(FAMILIES, family, lambda config, trait=trait: trait(whole(config)))
        assert error_of(*tiny(family, **changes), (12,), 1) > MOVED, f"trait {number}"
