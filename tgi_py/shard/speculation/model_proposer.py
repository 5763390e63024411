"""What draft models, Medusa heads and MTP heads share: when to run a pass, and what to verify.

Unlike an n-gram's, their drafts cost time whether or not they are verified. So a pass runs only
if its expected tokens outweigh that time, and a chain of drafts ends where the drafter is unsure.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tgi_py.kernels.batch import BatchShape
from tgi_py.models.decoder import Decoder
from tgi_py.models.traffic import WeightTraffic
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow, RequestState
from tgi_py.shard.speculation.acceptance import PRIOR_RATE, Acceptance
from tgi_py.shard.speculation.cost import PassCost, Roofline, StepEstimate
from tgi_py.shard.speculation.draft_runner import Draft
from tgi_py.shard.speculation.proposer import MAX_DRAFTS, Proposal, Proposer

# The share of the target's time that is spent on passes which are not expected to pay. They show
# when drafts have become good again.
_PROBE_SHARE = 0.015
# Catching up with a prompt must pay within this many tokens, or as many as have been generated.
_MIN_HORIZON_TOKENS = 128
# The most tokens in a pass that catches up, in multiples of `DevicePolicy.ridge_tokens`.
_CATCH_UP_RIDGES = 32
_UNUSABLE = -1  # in place of a draft that could not be verified, so that it counts as a miss


@dataclass(slots=True)
class _Record:
    """What is known of one request's drafts."""

    acceptance: Acceptance
    start: int  # the position of the first of its latest drafts
    drafts: list[Draft] = field(default_factory=list)  # those, verified or not, until scored


@dataclass(slots=True)
class _Chain:
    """A row's drafts, while they are being made."""

    proposal: Proposal
    drafts: list[int] = field(default_factory=list)
    chance: float = 1.0  # that all of them are accepted
    num_expected: float = 0.0


class ModelProposer(Proposer):
    """A proposer that runs a model on rank 0: one pass for each position that it drafts."""

    max_depth = MAX_DRAFTS
    kv_token_bytes = 0  # of its KV cache, which lies in the target's blocks

    def __init__(self, target: Decoder, traffic: WeightTraffic) -> None:
        policy = target.ops.runtime.policy
        roofline = Roofline.of(policy)
        self._target_cost = PassCost(target.traffic, roofline)
        self._pass_cost = PassCost(traffic, roofline)
        self._max_pass_tokens = _CATCH_UP_RIDGES * policy.ridge_tokens
        self._acceptance = Acceptance()
        self._records: dict[RequestState, _Record] = {}
        self._probe_budget = 0.0

    def reserve(self, model_runner: ModelRunner, max_shape: BatchShape) -> None:
        """Allocates its static buffers, beside those of the target's runner."""
        self._model_runner = model_runner
        self._max_pass_tokens = min(self._max_pass_tokens, max_shape.tokens)

    def allocate_cache(self, num_blocks: int) -> None:
        """Replaces its KV cache. `warm_up` must follow."""
        return

    @abstractmethod
    def warm_up(self, shapes: Sequence[BatchShape]) -> None:
        """Compiles and captures its passes, given the shapes that the target warms up."""

    @abstractmethod
    def _num_behind(self, request: RequestState) -> int | None:
        """The tokens that it must run before it can draft for a request. None if it cannot."""

    @abstractmethod
    def _draft(self, drafts: Mapping[RequestState, Sequence[int]]) -> dict[RequestState, Draft]:
        """One pass: the token after each request's drafts so far, of which all have as many.

        It leaves out a request that it has not caught up with.
        """

    def admit(self, request: RequestState) -> None:
        self._records[request] = _Record(self._acceptance.for_request(), request.length)

    def free(self, request: RequestState) -> None:
        del self._records[request]

    def would_propose(self, proposals: Sequence[Proposal], num_tokens: int) -> bool:
        step = StepEstimate(self._target_cost, num_tokens, num_tokens)
        return any(self._choose(proposals, step))

    def propose(self, proposals: Sequence[Proposal], num_tokens: int) -> None:
        step = StepEstimate(self._target_cost, num_tokens, num_tokens)
        for proposal in proposals:
            step.add(len(proposal.drafts), proposal.num_expected)
        paying, probes = self._choose(proposals, step)
        self._probe_budget -= sum(self._probe_cost(probe.request) for probe in probes)
        chains = [_Chain(proposal) for proposal in (*paying, *probes)]
        for chain in chains:
            proposal = chain.proposal
            step.add(-len(proposal.drafts), -proposal.num_expected)
            record = self._records[proposal.request]
            record.start, record.drafts = proposal.request.length, []

        growing = chains
        while growing:
            growing = self._grow(growing, step)
        for chain in chains:
            if chain.num_expected > chain.proposal.num_expected:
                chain.proposal.drafts = chain.drafts
                chain.proposal.num_expected = chain.num_expected

    def launched(self, rows: Sequence[ActiveRow], seconds: float) -> None:
        self._target_cost.fit(sum(active.row.num_tokens for active in rows), seconds)
        # It saves up for no more than the largest pass.
        earned = _PROBE_SHARE * self._target_cost(len(rows))
        self._probe_budget = min(
            self._probe_budget + earned, self._pass_cost(self._max_pass_tokens)
        )

    def observe(self, active: ActiveRow, num_sampled: int, num_rows: int) -> None:
        if not (num_sampled and (record := self._records.get(active.request))):
            return
        sampled = active.request.tokens[record.start : record.start + len(record.drafts)]
        for draft, token in zip(record.drafts, sampled, strict=False):
            record.acceptance.update(draft.confidence, accepted=draft.token == token)
            if draft.token != token:
                break
        record.drafts = []

    def _choose(
        self, proposals: Sequence[Proposal], step: StepEstimate
    ) -> tuple[list[Proposal], list[Proposal]]:
        """The rows for which drafting should pay, and at most one more to probe."""
        verify_price = step.verify_price
        price = verify_price + step.in_tokens(self._pass_cost(len(proposals)) / len(proposals))

        def pays(proposal: Proposal, rate: float, num_behind: int) -> bool:
            depths = range(1, min(proposal.max_drafts, self.max_depth) + 1)
            gain = sum(max(rate**depth - price, 0) for depth in depths)  # in tokens, for a step
            gain -= max(proposal.num_expected - verify_price * len(proposal.drafts), 0)
            catch_up = step.in_tokens(self._pass_cost(num_behind + 1) - self._pass_cost(1))
            return gain > 0 and gain * _horizon(proposal.request) / (1 + gain) > catch_up

        paying, backed_off = [], []
        for proposal in proposals:
            if (num_behind := self._num_behind(proposal.request)) is None:
                continue
            if pays(proposal, self._records[proposal.request].acceptance.rate, num_behind):
                paying.append(proposal)
            elif pays(proposal, PRIOR_RATE, num_behind):
                backed_off.append(proposal)
        # The request that has gone longest without a draft is the next to be probed.
        backed_off.sort(key=lambda each: self._records[each.request].start - each.request.length)
        probes = [p for p in backed_off[:1] if self._probe_cost(p.request) <= self._probe_budget]
        return paying, probes

    def _probe_cost(self, request: RequestState) -> float:
        return self._pass_cost(min((self._num_behind(request) or 0) + 1, self._max_pass_tokens))

    def _grow(self, chains: list[_Chain], step: StepEstimate) -> list[_Chain]:
        """Runs a pass. Returns the chains that are worth another."""
        drafted = self._draft({chain.proposal.request: chain.drafts for chain in chains})
        pass_cost = self._pass_cost(len(chains))
        step.drafting_cost += pass_cost
        growing, cells = [], []
        for chain in chains:
            request, record = chain.proposal.request, self._records[chain.proposal.request]
            if not (draft := drafted.get(request)):
                continue
            if draft.token in request.eos_token_ids:  # no token follows it, so there is no gain
                record.drafts.append(draft)
                continue
            if not self._can_verify(request, [*chain.drafts, draft.token]):
                record.drafts.append(draft._replace(token=_UNUSABLE))
                continue
            record.drafts.append(draft)
            chain.chance *= record.acceptance.of(draft.confidence)
            if chain.chance <= step.verify_price:
                continue
            cells.append((request.admit.slot, request.length + len(chain.drafts), draft.token))
            chain.drafts.append(draft.token)
            chain.num_expected += chain.chance
            step.add(1, chain.chance)
            price = step.verify_price + step.in_tokens(pass_cost / len(chains))
            has_room = len(chain.drafts) < min(chain.proposal.max_drafts, self.max_depth)
            if has_room and chain.chance * record.acceptance.rate > price:
                growing.append(chain)
        if growing:  # the next pass reads them there
            inputs = self._model_runner.inputs
            inputs.write(inputs.history, cells)
        return growing

    def _can_verify(self, request: RequestState, drafts: list[int]) -> bool:
        in_vocabulary = drafts[-1] < self._model_runner.model.vocab_size
        return in_vocabulary and len(request.allowed_prefix(drafts)) == len(drafts)


def _horizon(request: RequestState) -> int:
    """A guess at how many more tokens a request will generate."""
    num_generated = request.length - request.admit.prompt_length
    return min(request.admit.max_length - request.length, max(_MIN_HORIZON_TOKENS, num_generated))
