"""A model of the time that a forward pass takes, in bytes that the device could read meanwhile.

It is calculated rather than measured, so the same requests get the same drafts under any load.
"""

import math
from dataclasses import dataclass

from tgi_py.kernels.runtime import DevicePolicy
from tgi_py.models.traffic import WeightTraffic

# The fixed cost of a pass (Python, sampling, and the wait for its tokens), and of a layer's small
# kernels. On a CPU they are 0.2 ms and 20 us at 20 GB/s; on a GPU, 0.15 ms and 20 us at 3 TB/s.
CPU_OVERHEAD, GPU_OVERHEAD = (4e6, 4e5), (4.5e8, 6e7)


@dataclass(frozen=True, slots=True)
class PassCost:
    """The cost of one model's pass on one kind of device."""

    traffic: WeightTraffic
    policy: DevicePolicy

    def __call__(self, num_tokens: int) -> float:
        traffic = self.traffic
        per_pass, per_layer = CPU_OVERHEAD if self.policy.host_visible else GPU_OVERHEAD
        experts_read = 1 - (1 - traffic.expert_share) ** num_tokens
        reading = traffic.dense_bytes + experts_read * traffic.expert_bytes
        token_bytes = traffic.dense_bytes + traffic.expert_share * traffic.expert_bytes
        arithmetic = token_bytes * num_tokens / self.policy.ridge_tokens
        # The roofline, with a rounded corner: reading and arithmetic overlap only in part.
        return math.hypot(reading, arithmetic) + per_pass + per_layer * traffic.num_layers


@dataclass(slots=True)
class StepEstimate:
    """What a step will cost and yield, as drafts are added to it."""

    target_cost: PassCost
    num_tokens: int  # that the target will run
    num_expected: float  # that it should generate
    drafting_cost: float = 0.0

    def add(self, num_drafts: int, num_expected: float) -> None:
        self.num_tokens += num_drafts
        self.num_expected += num_expected

    def in_tokens(self, cost: float) -> float:
        """How many tokens such steps generate for this cost. Work pays if it yields more."""
        return cost * self.num_expected / (self.target_cost(self.num_tokens) + self.drafting_cost)

    @property
    def verify_price(self) -> float:
        """The acceptance probability at which one more draft pays for its place in the step."""
        cost = self.target_cost
        return self.in_tokens(cost(self.num_tokens + 1) - cost(self.num_tokens))
