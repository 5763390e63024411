"""The keys of the prefix cache: a hash for each full block of a sequence."""

from array import array
from functools import reduce
from hashlib import sha256

from tgi_py.front.scheduler.sequence import Owner, Sequence
from tgi_py.protocol.media import ImageSpan
from tgi_py.protocol.worker import Capabilities
from tgi_py.specs.vision.spec import SpanAttention


class BlockHasher:
    """Hashes blocks in a chain, so that a hash identifies every token up to its block's end.

    A hash also covers all that those tokens can see ahead: the whole of an image that has begun,
    or a prefix LM's whole prompt. So a hit may end at any block, even in the middle of either.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._block_size = capabilities.block_size
        self._rope_fixed_until = capabilities.rope_fixed_until
        self._is_prefix_lm = capabilities.span_attention is SpanAttention.PROMPT

    def hashes(self, sequence: Sequence[Owner], num_blocks: int) -> list[bytes]:
        """The hashes of the first `num_blocks` blocks. Each is computed once and kept."""
        hashes, size = sequence.block_hashes, self._block_size
        for start in range(len(hashes) * size, num_blocks * size, size):
            parent = hashes[-1] if hashes else self._root_hash(sequence)
            for image in sequence.request.images:
                if start <= image.span.start < start + size:
                    parent = _hash_image(parent, image.span)
            hashes.append(_hash_block(parent, sequence.tokens[start : start + size]))
        return hashes[:num_blocks]

    def _root_hash(self, sequence: Sequence[Owner]) -> bytes:
        """Covers the cache salt, and what else KV depends on: the LoRA adapter and RoPE table."""
        salt = sha256(sequence.request.cache_salt.encode()).digest()
        length, fixed_until = len(sequence.request.prompt), self._rope_fixed_until
        rope_is_scaled = fixed_until is not None and length > fixed_until
        root = _hash_block(salt + sequence.adapter_key, [length if rope_is_scaled else 0])
        if self._is_prefix_lm and sequence.request.images:
            return reduce(
                _hash_image, sequence.image_spans, _hash_block(root, sequence.request.prompt)
            )
        return root


def _hash_image(parent: bytes, span: ImageSpan) -> bytes:
    return _hash_block(parent + b"image" + span.digest, [span.start, span.end, *span.grid])


def _hash_block(parent: bytes, tokens: list[int]) -> bytes:
    return sha256(parent + array("I", tokens).tobytes()).digest()
