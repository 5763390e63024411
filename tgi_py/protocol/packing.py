"""Encodes the structs of this package as the MessagePack bytes that proto/shard.proto carries."""

import asyncio
from collections.abc import AsyncIterable

from msgspec.msgpack import Decoder, Encoder

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.media import EncodeImage
from tgi_py.protocol.request import Grammar, Request
from tgi_py.protocol.shard_pb2 import Adapter
from tgi_py.protocol.step import StepPlan, StepResult
from tgi_py.protocol.worker import Capabilities, LoadProgress

pack = Encoder().encode
unpack_plan = Decoder(StepPlan).decode
unpack_result = Decoder(StepResult).decode
unpack_load = Decoder(LoadRequest).decode
unpack_progress = Decoder(LoadProgress).decode
unpack_capabilities = Decoder(Capabilities).decode
unpack_grammar = Decoder(Grammar).decode
unpack_image = Decoder(EncodeImage).decode


def check_packable(request: Request) -> None:
    """Refuses a request that MessagePack cannot encode, which would later fail a whole plan."""
    try:
        pack((request.sampling, request.logprob_options, request.grammar))
    except (OverflowError, UnicodeEncodeError):
        raise InvalidRequest("a parameter is over 64 bits, or has a lone surrogate") from None


async def join_adapter(messages: AsyncIterable[Adapter]) -> tuple[int, bytes]:
    """The adapter slot and the payload of an adapter that is streamed in pieces."""
    slot, pieces = 0, []
    async for message in messages:
        slot = message.slot
        pieces.append(message.piece)
    return slot, await asyncio.to_thread(b"".join, pieces)  # a large join releases the GIL
