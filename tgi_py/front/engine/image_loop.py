"""Sends images to rank 0's vision tower, one at a time, beside the loop of steps."""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import NoReturn

from tgi_py.errors import Fault, InvalidRequest, RequestError
from tgi_py.front.engine.generation import Generation
from tgi_py.front.scheduler.images import ImageScheduler
from tgi_py.front.shards.client import ConnectionLost, ShardClient
from tgi_py.protocol.media import PromptImage
from tgi_py.system.tasks import cancel_and_wait
from tgi_py.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class ImageLoop:
    """Makes the control calls that an `ImageScheduler` asks for.

    `on_ready` is called when a sequence has gone back to the waiting queue.
    """

    def __init__(self, metrics: Metrics, on_ready: Callable[[], None]) -> None:
        self._metrics = metrics
        self._on_ready = on_ready
        self._changed = asyncio.Event()

    def wake(self) -> None:
        """Says that a sequence has come or left, or that the cache may have more room."""
        self._changed.set()

    async def run(self, images: ImageScheduler[Generation], shard: ShardClient) -> NoReturn:
        """Runs until the shard is lost."""
        while True:
            self._changed.clear()
            num_waiting, image = len(images), images.next_encode()
            if len(images) < num_waiting:
                self._on_ready()
            await (self._encode(images, shard, image) if image else self._changed.wait())

    async def _encode(
        self, images: ImageScheduler[Generation], shard: ShardClient, image: PromptImage
    ) -> None:
        """Cancelling the call stops the tower, so it lasts only while someone wants the image."""
        started_at = monotonic()
        call = asyncio.ensure_future(shard.encode_image(images.message(image)))
        call.add_done_callback(lambda _: self.wake())
        try:
            while not call.done():
                if not images.is_wanted(image):
                    return
                await self._changed.wait()
                self._changed.clear()
            call.result()
        except ConnectionLost:
            raise
        except InvalidRequest as error:
            self._fail(images, error)
        except Fault as fault:
            log.warning("An image could not be encoded. %s", fault)
            self._fail(images, RequestError(f"an image could not be encoded: {fault.problem}"))
        else:
            images.add(image)
            self._metrics.image_encode_count.add(1)
            self._metrics.image_encode_duration.observe(monotonic() - started_at)
        finally:
            await cancel_and_wait([call])

    def _fail(self, images: ImageScheduler[Generation], error: RequestError) -> None:
        self._metrics.image_encode_failure.add(1)
        if images.encoding:
            images.encoding.owner.end(error)
