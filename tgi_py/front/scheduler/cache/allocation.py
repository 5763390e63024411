"""What the KV cache manager hands to the scheduler."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class PrefixHit:
    """The cached start of a sequence.

    It holds no reference to its blocks, so it is valid only until the cache next changes.
    """

    num_tokens: int
    blocks: list[int]


@dataclass(slots=True, eq=False)
class KVAllocation:
    """The KV cache that one running sequence references. Only the manager changes it."""

    blocks: list[int]  # the block table
    capacity: int  # the tokens that fit; stored, since every decode row compares with it
    num_published: int  # leading blocks that came from the prefix cache, or were offered to it
