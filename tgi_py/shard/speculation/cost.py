"""The time that a forward pass takes, in bytes that the device could read meanwhile."""

import math
from dataclasses import dataclass
from typing import Self

from tgi_py.kernels.runtime import DevicePolicy
from tgi_py.models.traffic import WeightTraffic

# The fixed cost of a pass (Python, sampling, and the wait for its tokens), and of a layer's small
# kernels. On a CPU they are 0.2 ms and 20 us at 20 GB/s; on a GPU, 0.15 ms and 20 us at 3 TB/s.
_CPU_OVERHEAD, _GPU_OVERHEAD = (4e6, 4e5), (4.5e8, 6e7)
# Reading and arithmetic overlap, so a pass takes about the longer of the two. Step times of a 1.7B
# model on a CPU fit their 4-norm, plus this share of the arithmetic, which overlaps with nothing.
_SERIAL_SHARE = 0.1
_LEARNING_RATE = 0.25
_MAX_LOG_ERROR = 0.7  # so that a step which the system interrupted moves the fit only a little
_MIN_RIDGE_TOKENS, _MAX_RIDGE_TOKENS = 2, 64


@dataclass(slots=True)
class Roofline:
    """A device's speeds. The target's and the drafter's costs share one."""

    is_cpu: bool
    ridge_tokens: float  # see `DevicePolicy`
    seconds_per_byte: float | None = None  # until a step has been timed

    @classmethod
    def of(cls, policy: DevicePolicy) -> Self:
        return cls(policy.host_visible, policy.ridge_tokens)


@dataclass(frozen=True, slots=True)
class PassCost:
    """The cost of one model's pass on one device."""

    traffic: WeightTraffic
    roofline: Roofline

    def __call__(self, num_tokens: int) -> float:
        reading, arithmetic = self._parts(num_tokens)
        overlapped: float = (reading**4 + arithmetic**4) ** 0.25
        return overlapped + _SERIAL_SHARE * arithmetic + self._overhead

    def fit(self, num_tokens: int, seconds: float) -> None:
        """Moves a CPU's roofline towards a timed pass, by a gradient step on the log of the time.

        The ridge differs severalfold between processors, and with what else is using the memory.
        A model so small that overhead is most of its time says nothing about it.
        """
        roofline, cost = self.roofline, self(num_tokens)
        if not roofline.is_cpu or self(1) < 2 * self._overhead or seconds <= 0:
            return
        rate = roofline.seconds_per_byte or seconds / cost
        error = min(max(math.log(seconds / (rate * cost)), -_MAX_LOG_ERROR), _MAX_LOG_ERROR)
        reading, arithmetic = self._parts(num_tokens)
        arithmetic_share = arithmetic**4 / (reading**4 + arithmetic**4)
        reading_change = math.exp(_LEARNING_RATE * error * (1 - arithmetic_share))
        arithmetic_change = math.exp(_LEARNING_RATE * error * arithmetic_share)
        roofline.seconds_per_byte = rate * reading_change
        ridge_tokens = roofline.ridge_tokens * reading_change / arithmetic_change
        roofline.ridge_tokens = min(max(ridge_tokens, _MIN_RIDGE_TOKENS), _MAX_RIDGE_TOKENS)

    @property
    def _overhead(self) -> float:
        per_pass, per_layer = _CPU_OVERHEAD if self.roofline.is_cpu else _GPU_OVERHEAD
        return per_pass + per_layer * self.traffic.num_layers

    def _parts(self, num_tokens: int) -> tuple[float, float]:
        """The cost of reading the weights, and that of the arithmetic."""
        traffic = self.traffic
        experts_read = 1 - (1 - traffic.expert_share) ** num_tokens
        token_bytes = traffic.dense_bytes + traffic.expert_share * traffic.expert_bytes
        return (
            traffic.dense_bytes + experts_read * traffic.expert_bytes,
            token_bytes * num_tokens / self.roofline.ridge_tokens,
        )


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
