"""Which heads, and which columns of an MLP, each shard takes."""

import math
from dataclasses import dataclass

from tgi_py.errors import Fault
from tgi_py.specs.spec import DecoderSpec

_TILE = 16  # slices of this many columns keep matmuls aligned


@dataclass(frozen=True, slots=True)
class TensorParallelSplit:
    """One shard's place. Cuts fall on multiples of `group` columns wherever they can."""

    rank: int
    shards: int
    group: int  # the inputs that share a quantisation scale

    def inner(self, width: int) -> range:
        if width < self.shards:
            raise _too_many(self.shards, width, "columns in an MLP")
        return _cut(width, self.shards, self.rank, math.lcm(self.group, _TILE))

    def heads(self, spec: DecoderSpec) -> tuple[range, range]:
        """Query heads and KV heads. A shard has whole KV groups, or else a part of one."""
        if spec.heads < self.shards:
            raise _too_many(self.shards, spec.heads, "attention heads")
        queries = spec.heads // spec.kv_heads
        if spec.kv_heads >= self.shards:
            kv = _cut(spec.kv_heads, self.shards, self.rank, self._unit(queries * spec.head_size))
            return range(kv.start * queries, kv.stop * queries), kv
        teams = [_cut(self.shards, spec.kv_heads, head, 1) for head in range(spec.kv_heads)]
        head, team = next((head, team) for head, team in enumerate(teams) if self.rank in team)
        mine = _cut(queries, len(team), self.rank - team.start, self._unit(spec.head_size))
        return range(head * queries + mine.start, head * queries + mine.stop), range(head, head + 1)

    def _unit(self, columns: int) -> int:
        """How many things of `columns` columns make a whole number of groups."""
        return self.group // math.gcd(self.group, columns)


def _cut(total: int, parts: int, index: int, unit: int) -> range:
    """Later parts are the larger, since rank 0 has the head to compute as well."""
    if total // unit < parts:
        unit = 1
    units = total // unit
    stop = total if index == parts - 1 else units * (index + 1) // parts * unit
    return range(units * index // parts * unit, stop)


def _too_many(shards: int, limit: int, things: str) -> Fault:
    return Fault(
        "too-many-shards",
        f"The model has {limit} {things}, too few for {shards} shards",
        f"pass --num-shard {limit} or less",
    )
