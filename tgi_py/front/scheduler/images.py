"""The index of rank 0's image cache, and the sequences that wait for the vision tower.

A sequence comes here from the head of the waiting queue, once its prefix hit shows which images
it needs, and goes back when they are all resident. So text requests never wait behind it.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import Generic

from tgi_py.front.scheduler.crash_blame import is_suspect
from tgi_py.front.scheduler.queue import WaitingQueue
from tgi_py.front.scheduler.sequence import Owner, Sequence
from tgi_py.protocol.media import EncodeImage, PromptImage
from tgi_py.protocol.step import Admit
from tgi_py.protocol.worker import Capabilities

_Images = dict[bytes, PromptImage]  # by digest


def feature_bytes(images: Iterable[PromptImage], capabilities: Capabilities) -> int:
    """The room that images take in the cache. One that is repeated counts once."""
    lengths = {image.span.digest: image.span.end - image.span.start for image in images}
    return sum(lengths.values()) * capabilities.image_token_bytes


class ImageScheduler(Generic[Owner]):
    """Decides which image is encoded next, one at a time, and which are evicted for it.

    Images go least recently used first, but never while a prompt has yet to read them.
    """

    def __init__(self, capabilities: Capabilities, ready: WaitingQueue[Owner]) -> None:
        self.encoding: Sequence[Owner] | None = None  # the one whose images are being encoded
        self._capabilities = capabilities
        self._ready = ready
        self._queue: WaitingQueue[Owner] = WaitingQueue()
        self._needs: dict[Sequence[Owner], _Images] = {}  # of `encoding`, and of `_queue`
        self._resident: dict[bytes, int] = {}  # bytes by digest, least recently used first
        self._reserved: dict[Sequence[Owner], _Images] = {}  # until its prefill is scheduled
        self._in_plans: Counter[bytes] = Counter()  # named by admits that are still in flight

    def __len__(self) -> int:
        """The sequences that wait for an image."""
        return len(self._needs)

    @property
    def resident_bytes(self) -> int:
        return sum(self._resident.values())

    @property
    def has_suspect(self) -> bool:
        """Whether a crash suspect is here. It must be encoded alone, as it would run alone."""
        return any(each and is_suspect(each) for each in (self.encoding, self._queue.first))

    def lacks(self, sequence: Sequence[Owner], num_cached_tokens: int) -> bool:
        """Whether a sequence needs an image that is not resident, after this prefix hit."""
        return not _needed(sequence, num_cached_tokens).keys() <= self._resident.keys()

    def wait_for(self, sequence: Sequence[Owner], num_cached_tokens: int) -> None:
        """Takes a sequence out of the ready queue, until it no longer `lacks` an image."""
        self._ready.discard(sequence)
        self.release(sequence)  # else two that each hold a part of their images could deadlock
        self._needs[sequence] = _needed(sequence, num_cached_tokens)
        self._queue.insert_by_arrival(sequence)

    def next_encode(self) -> PromptImage | None:
        """The image to encode now, if one is waited for and has room. It readies sequences too."""
        while sequence := self.encoding or self._queue.first:
            needed = self._needs[sequence]
            if not self.encoding:
                if not self._make_room(needed):
                    return None
                self._queue.take(sequence)
                self.encoding = sequence
            for digest, image in needed.items():
                if digest not in self._resident:
                    return image
            self._reserved[sequence], self.encoding = self._needs.pop(sequence), None
            self._ready.insert_by_arrival(sequence)
        return None

    def message(self, image: PromptImage) -> EncodeImage:
        """The control call for the image that `next_encode` has just given."""
        assert self.encoding
        tokens = self.encoding.request.prompt[image.span.start : image.span.end]
        return EncodeImage(image.pixels, tokens.count(tokens[0]), keep=tuple(self._resident))

    def is_wanted(self, image: PromptImage) -> bool:
        return any(image.span.digest in needed for needed in self._needs.values())

    def add(self, image: PromptImage) -> None:
        """Records that the image from `next_encode` is now resident."""
        self._resident[image.span.digest] = feature_bytes([image], self._capabilities)
        if self.encoding:
            self.encoding.num_images_encoded += 1

    def admit(self, sequence: Sequence[Owner], num_cached_tokens: int) -> None:
        """Holds the images of a sequence that the plan being made admits."""
        self._reserved[sequence] = needed = _needed(sequence, num_cached_tokens)
        self._in_plans.update(image.span.digest for image in sequence.request.images)
        for digest in needed:
            self._resident[digest] = self._resident.pop(digest)

    def commit(self, admits: Iterable[Admit]) -> None:
        """The shard has applied these admits, so each slot now has its own hold on its images."""
        self._in_plans -= Counter(span.digest for admit in admits for span in admit.images)

    def release(self, sequence: Sequence[Owner]) -> None:
        self._reserved.pop(sequence, None)

    def discard(self, sequence: Sequence[Owner]) -> None:
        """Forgets a sequence that has left, wherever it is."""
        self.release(sequence)
        if self._needs.pop(sequence, None):
            self._queue.discard(sequence)
            if sequence is self.encoding:
                self.encoding = None

    def requeue(self) -> None:
        """Sends every sequence back to the ready queue, for when the shards have lost the cache."""
        for sequence in list(self._needs):
            self.discard(sequence)
            self._ready.insert_by_arrival(sequence)

    def _make_room(self, needed: _Images) -> bool:
        """Evicts until `needed` fits. Returns False if it must wait for others to be read."""
        held = {*self._in_plans, *chain.from_iterable(self._reserved.values())} - needed.keys()
        others = {digest: size for digest, size in self._resident.items() if digest not in needed}
        room = self._capabilities.image_cache_bytes
        room -= feature_bytes(needed.values(), self._capabilities)
        held_bytes = sum(size for digest, size in others.items() if digest in held)
        if held_bytes > max(room, 0):
            return False
        excess = sum(others.values()) - room
        for digest, size in others.items():
            if excess > 0 and digest not in held:
                del self._resident[digest]
                excess -= size
        return True


def _needed(sequence: Sequence[Owner], num_cached_tokens: int) -> _Images:
    images = sequence.request.images
    return {image.span.digest: image for image in images if image.span.end > num_cached_tokens}
