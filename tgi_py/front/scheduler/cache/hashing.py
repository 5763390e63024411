"""The keys of the prefix cache: a hash for each full block of a sequence."""

from array import array
from hashlib import sha256

from tgi_py.front.scheduler.sequence import Owner, Sequence
from tgi_py.protocol.worker import Capabilities


class BlockHasher:
    """Hashes blocks in a chain, so that a hash identifies every token up to its block's end."""

    def __init__(self, capabilities: Capabilities) -> None:
        self._block_size = capabilities.block_size
        self._rope_fixed_until = capabilities.rope_fixed_until

    def hashes(self, sequence: Sequence[Owner], num_blocks: int) -> list[bytes]:
        """The hashes of the first `num_blocks` blocks. Each is computed once and kept."""
        hashes, size = sequence.block_hashes, self._block_size
        for start in range(len(hashes) * size, num_blocks * size, size):
            parent = hashes[-1] if hashes else self._root_hash(sequence)
            hashes.append(_hash_block(parent, sequence.tokens[start : start + size]))
        return hashes[:num_blocks]

    def _root_hash(self, sequence: Sequence[Owner]) -> bytes:
        """Covers the cache salt, and what else KV depends on: the LoRA adapter and RoPE table."""
        salt = sha256(sequence.request.cache_salt.encode()).digest()
        length, fixed_until = len(sequence.request.prompt), self._rope_fixed_until
        rope_is_scaled = fixed_until is not None and length > fixed_until
        return _hash_block(salt + sequence.adapter_key, [length if rope_is_scaled else 0])


def _hash_block(parent: bytes, tokens: list[int]) -> bytes:
    return sha256(parent + array("I", tokens).tobytes()).digest()
