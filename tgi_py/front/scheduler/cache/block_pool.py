"""The KV blocks: who holds each, and which prefixes they remember."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import sha256


def chain(previous: bytes, tokens: list[int]) -> bytes:
    """The key of a full block. It stands for every token up to the block's end."""
    return sha256(previous + array("I", tokens).tobytes()).digest()


class BlockPool:
    """Hands out blocks: those freed last, then untouched ones, then the stalest prefixes.

    A block is held (by one sequence or more), idle (unheld, but still in the index), free,
    or untouched. At most `most_idle` stay idle, which bounds the memory that the index touches.
    """

    def __init__(self, size: int, most_idle: int) -> None:
        self.size = size
        self._most_idle = most_idle
        self._touched = 0
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._blocks: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix."""
        found = []
        for key in keys:
            if (block := self._blocks.get(key)) is None:
                break
            found.append(block)
        return found

    def count_idle(self, blocks: list[int]) -> int:
        """By how much sharing these would lower `available`."""
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: list[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def take(self) -> int:
        if self._free:
            block = self._free.pop()
        elif self._touched < self.size:
            block = self._touched
            self._touched += 1
        else:
            block = self._forget_stalest()
        self._holders[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later sequences. The first block with a key keeps it."""
        if key not in self._blocks:
            self._blocks[key] = block
            self._keys[block] = key

    def release(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix is forgotten from its end and its start stays of use.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._keys:
                self._idle[block] = None
            else:
                self._free.append(block)
        while len(self._idle) > self._most_idle:
            self._free.append(self._forget_stalest())

    def _forget_stalest(self) -> int:
        block, _ = self._idle.popitem(last=False)
        del self._blocks[self._keys.pop(block)]
        return block
