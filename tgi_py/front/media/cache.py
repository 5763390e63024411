"""Keeps processed images, since a chat sends all of its images again with every turn."""

from collections import OrderedDict
from threading import Lock

from tgi_py.front.media.processors.base import ProcessedImage


class ProcessedImageCache:
    """By a hash of the image as it was sent. The least recently used go first. Thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._images: OrderedDict[bytes, ProcessedImage] = OrderedDict()
        self._lock = Lock()

    def get(self, key: bytes) -> ProcessedImage | None:
        with self._lock:
            if image := self._images.get(key):
                self._images.move_to_end(key)
            return image

    def add(self, key: bytes, image: ProcessedImage) -> None:
        with self._lock:
            if key in self._images or _size(image) > self._max_bytes:
                return
            self._images[key] = image
            self._num_bytes += _size(image)
            while self._num_bytes > self._max_bytes:
                self._num_bytes -= _size(self._images.popitem(last=False)[1])


def _size(image: ProcessedImage) -> int:
    return len(image.pixels.data) + len(image.text)
