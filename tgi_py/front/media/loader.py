"""Takes a request's images from their sources to pixels, without blocking the event loop."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Lock

import msgspec
from PIL import Image

from tgi_py.errors import Forbidden, InvalidRequest
from tgi_py.front.media.allowlist import AddressAllowlist
from tgi_py.front.media.cache import ProcessedImageCache
from tgi_py.front.media.decode import decode, to_upright_rgb
from tgi_py.front.media.fetch import fetch
from tgi_py.front.media.processors.base import ImageProcessor, ProcessedImage
from tgi_py.front.media.source import (
    BadImage,
    ImageContent,
    ImageSource,
    is_data_url,
    is_web_url,
    read_data_url,
    too_many_bytes,
)
from tgi_py.settings import Settings
from tgi_py.system.offload import keyless, offload
from tgi_py.system.tasks import gather_or_cancel
from tgi_py.telemetry import tracing

_IMAGES_AT_ONCE = 4  # of one request
_MAX_DOWNLOADS = 64  # of all requests; each holds its file in memory until that is decoded
_BYTES_HASHED_PER_MICROSECOND = 500
# A decoded photo takes hundreds of megabytes, so few are decoded at a time, whatever the load.
_decode_lane = ThreadPoolExecutor(min(max((os.cpu_count() or 1) // 4, 2), 8), "decode-image")
# Pillow loads an opened file lazily, and the library's caller may give one to many requests.
_caller_image_lock = Lock()


class ImagesTooLong(InvalidRequest):
    """A prompt's images alone have more tokens than a prompt may."""

    code = "context_length_exceeded"


class ImageLoader:
    """Fetches, decodes and processes images, within the limits that the flags set."""

    def __init__(self, processor: ImageProcessor, settings: Settings) -> None:
        self._processor = processor
        self._settings = settings
        self.max_images = settings.max_images
        self._allowlist = AddressAllowlist(settings.allow_images_from)
        self._cache = ProcessedImageCache(settings.image_pixel_cache_size)
        self._downloads = asyncio.Semaphore(_MAX_DOWNLOADS)

    async def load(
        self, sources: Sequence[ImageSource], max_tokens: int, may_exceed: bool = False
    ) -> list[ProcessedImage]:
        """Raises `InvalidRequest`. Cancelling it stops the downloads and the decoding.

        A tiny file can become megabytes of pixels, so it keeps the pixels of only the last images,
        up to `max_tokens`. Unless `may_exceed` is set, it refuses the request at that point.
        """
        if keyless.get():
            raise Forbidden("A request with images needs the server's API key")
        if len(sources) > (limit := self.max_images):
            raise sources[limit].refusal(
                f"is one too many: a request may have at most {limit} images (--max-images)"
            )
        last_first, num_tokens = list(reversed(sources)), 0
        images = []
        with tracing.span("load_images"):
            for start in range(0, len(sources), _IMAGES_AT_ONCE):
                group = last_first[start : start + _IMAGES_AT_ONCE]
                for image in await gather_or_cancel(map(self._load_one, group)):
                    num_tokens += image.num_tokens
                    images.append(image if num_tokens <= max_tokens else _without_pixels(image))
                if num_tokens > max_tokens and not may_exceed:
                    raise ImagesTooLong(
                        f"This model's maximum context length allows {max_tokens} tokens in a "
                        f"prompt, but the images alone take {num_tokens} or more"
                    )
        return images[::-1]

    async def _load_one(self, source: ImageSource) -> ProcessedImage:
        content, settings = source.content, self._settings
        try:
            if not isinstance(content, str) or is_data_url(content):
                return await self._look_up_or_process(content)
            if not is_web_url(content):
                raise BadImage("must be an http, https or data URL; the server reads no files")
            # A URL is fetched for every request, since what it serves can change.
            async with self._downloads:
                limits = settings.max_image_bytes, settings.image_fetch_timeout
                return await self._look_up_or_process(
                    await fetch(content, self._allowlist, *limits)
                )
        except BadImage as error:
            raise source.refusal(error) from None

    async def _look_up_or_process(self, content: ImageContent) -> ProcessedImage:
        size = 0 if isinstance(content, Image.Image) else len(content)
        # A hit is found on another lane, so that it does not wait for others' decoding.
        key = await offload(lambda: self._key(content), size=size // _BYTES_HASHED_PER_MICROSECOND)
        return self._cache.get(key) or await offload(
            lambda: self._process(key, content), size=size, lane=_decode_lane
        )

    def _key(self, content: ImageContent) -> bytes:
        if isinstance(content, str):
            return b"url" + hashlib.sha256(content.encode(errors="replace")).digest()
        if isinstance(content, bytes):
            if len(content) > self._settings.max_image_bytes:
                raise too_many_bytes(self._settings.max_image_bytes)
            return b"file" + hashlib.sha256(content).digest()
        return b""  # a caller's image can change, so it is known only by its pixels

    def _process(self, key: bytes, content: ImageContent) -> ProcessedImage:
        settings = self._settings
        if isinstance(content, Image.Image):
            content = _copy_as_rgb(content, settings.max_image_pixels)
            key = repr(content.size).encode() + hashlib.sha256(content.tobytes()).digest()
        if image := self._cache.get(key):  # perhaps by a request that was ahead in the queue
            return image
        if isinstance(content, str):
            content = read_data_url(content, settings.max_image_bytes)
        if isinstance(content, bytes):
            content = decode(content, settings.max_image_pixels)
        image = self._processor.process(content)
        self._cache.add(key, image)
        return image


def _copy_as_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    try:
        with _caller_image_lock:
            return to_upright_rgb(image, max_pixels).copy()
    except (OSError, ValueError, SyntaxError, AssertionError) as error:
        raise BadImage(f"cannot be read, and may have been closed ({error})") from None


def _without_pixels(image: ProcessedImage) -> ProcessedImage:
    return replace(image, pixels=msgspec.structs.replace(image.pixels, data=b""))
