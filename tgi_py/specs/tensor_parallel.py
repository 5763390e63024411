"""Tensor parallelism: which attention heads, MLP columns and token ids each shard takes."""

import math
from dataclasses import dataclass

from tgi_py.errors import Fault

_ALIGNMENT = 16  # slices of this many columns keep matmuls aligned


@dataclass(frozen=True, slots=True)
class TensorParallelSplit:
    """One rank's share of a tensor-parallel model.

    Splits fall on multiples of `group` columns wherever they can, so that a quantisation group
    stays on one shard.
    """

    rank: int
    shards: int
    group: int  # the inputs that share a quantisation scale

    def inner(self, width: int) -> range:
        """This shard's columns of an MLP whose intermediate size is `width`."""
        if width < self.shards:
            raise _too_many_shards(self.shards, width, "columns in an MLP")
        return _split_range(width, self.shards, self.rank, math.lcm(self.group, _ALIGNMENT))

    def vocabulary(self, size: int) -> tuple[range, ...]:
        """Every shard's rows of the embedding and the LM head, by rank."""
        return tuple(
            _split_range(size, self.shards, rank, _ALIGNMENT) for rank in range(self.shards)
        )

    def heads(self, heads: int, kv_heads: int, head_size: int) -> tuple[range, range]:
        """This shard's query heads and KV heads.

        With fewer KV heads than shards, each KV head is replicated on several ranks, which divide
        its query heads among them.
        """
        if heads < self.shards:
            raise _too_many_shards(self.shards, heads, "attention heads")
        q_per_kv = heads // kv_heads
        if kv_heads >= self.shards:
            kv = _split_range(
                kv_heads,
                self.shards,
                self.rank,
                self._heads_per_unit(q_per_kv * head_size),
            )
            return range(kv.start * q_per_kv, kv.stop * q_per_kv), kv
        ranks_by_kv_head = [
            _split_range(self.shards, kv_heads, head, 1) for head in range(kv_heads)
        ]
        head, ranks = next(
            (head, ranks) for head, ranks in enumerate(ranks_by_kv_head) if self.rank in ranks
        )
        local = _split_range(
            q_per_kv, len(ranks), self.rank - ranks.start, self._heads_per_unit(head_size)
        )
        first = head * q_per_kv
        return range(first + local.start, first + local.stop), range(head, head + 1)

    def _heads_per_unit(self, columns: int) -> int:
        """The fewest heads, of `columns` columns each, that fill whole quantisation groups."""
        return self.group // math.gcd(self.group, columns)


def _split_range(total: int, parts: int, index: int, unit: int) -> range:
    """Part `index` of range(total), split at multiples of `unit` if there are enough of them.

    Later parts are the larger ones, since rank 0 also samples, drafts and encodes images.
    """
    if total // unit < parts:
        unit = 1
    units = total // unit
    stop = total if index == parts - 1 else units * (index + 1) // parts * unit
    return range(units * index // parts * unit, stop)


def _too_many_shards(shards: int, limit: int, what: str) -> Fault:
    return Fault(
        "too-many-shards",
        f"The model has {limit} {what}, too few for {shards} shards",
        f"pass --num-shard {limit} or less",
    )
