"""The price of a draft, on made-up timings."""

import pytest

from tgi_py.kernels.runtime import CPU_POLICY, GPU_POLICY
from tgi_py.models.traffic import WeightTraffic
from tgi_py.shard.speculation.cost import PassCost, Roofline, StepEstimate

DENSE = WeightTraffic(3_400_000_000, 24)


def fitted(traffic, policy, ridge_tokens):
    """After four requests, each a prompt and steps with drafts, and one step that stalled."""
    cost = PassCost(traffic, Roofline.of(policy))
    real = PassCost(traffic, Roofline(True, ridge_tokens))
    for request in range(4):
        for num_tokens in (40, *[4, 2, 5, 1, 3] * 4):
            cost.fit(num_tokens, real(num_tokens) / 3e10)
        if request == 2:
            cost.fit(4, 10.0)
    return cost.roofline.ridge_tokens


@pytest.mark.parametrize("ridge_tokens", [3.5, 8, 16])
def test_a_cpus_ridge_is_learnt_from_its_steps(ridge_tokens):
    assert fitted(DENSE, CPU_POLICY, ridge_tokens) == pytest.approx(ridge_tokens, rel=0.1)


def test_nothing_is_learnt_from_a_gpus_launches_or_from_a_tiny_model():
    assert fitted(DENSE, GPU_POLICY, 3) == GPU_POLICY.ridge_tokens
    assert fitted(WeightTraffic(1_000_000, 2), CPU_POLICY, 3) == CPU_POLICY.ridge_tokens


def test_a_draft_costs_more_in_a_crowd_and_where_it_reads_more_experts():
    def price(traffic, num_rows):
        cost = PassCost(traffic, Roofline.of(CPU_POLICY))
        return StepEstimate(cost, num_rows, num_rows).verify_price

    mixture = WeightTraffic(1_000_000_000, 24, expert_bytes=30_000_000_000, expert_share=1 / 16)
    assert price(DENSE, 1) < 0.05 and price(DENSE, 16) > 0.9 and price(mixture, 1) > 0.5
