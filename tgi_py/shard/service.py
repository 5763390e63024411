"""The shard's gRPC service: `Shard` of proto/shard.proto."""

import asyncio

from grpclib.server import Stream

from tgi_py.errors import Fault
from tgi_py.protocol import shard_pb2 as pb
from tgi_py.protocol.grpc_errors import pack_fault, sending_errors
from tgi_py.protocol.packing import (
    join_adapter,
    pack,
    unpack_grammar,
    unpack_image,
    unpack_load,
    unpack_plan,
)
from tgi_py.protocol.shard_grpc import ShardBase
from tgi_py.protocol.step import StepPlan
from tgi_py.protocol.worker import LoadProgress
from tgi_py.shard.worker_thread import WorkerThread
from tgi_py.telemetry import logs, tracing


class ShardService(ShardBase):
    """The gRPC handlers, for any `Worker`.

    Loads, plans and images go to the worker thread. Grammars and adapters go to a thread pool, so
    that they never hold up a step.
    """

    def __init__(self, worker_thread: WorkerThread) -> None:
        self._worker_thread = worker_thread
        self._spans: dict[int, tracing.Span] = {}  # by slot

    async def Load(self, stream: Stream[pb.LoadRequest, pb.LoadEvent]) -> None:
        async for request in stream:
            with sending_errors("loading"):
                self._worker_thread.loads.put((unpack_load(request.packed), request.traceparent))
                while isinstance(event := await self._worker_thread.next_event(), LoadProgress):
                    await stream.send_message(pb.LoadEvent(progress=pack(event)))
                await stream.send_message(pb.LoadEvent(capabilities=pack(event)))

    async def Step(self, stream: Stream[pb.Plan, pb.Result]) -> None:
        reader = asyncio.create_task(self._read_plans(stream))
        try:
            while True:
                try:
                    result = pb.Result(packed=pack(await self._worker_thread.next_event()))
                except Fault as fault:
                    result = pb.Result(fault=pack_fault(fault))
                await stream.send_message(result)
        finally:
            reader.cancel()

    async def CompileGrammar(self, stream: Stream[pb.Grammar, pb.GrammarSize]) -> None:
        async for request in stream:
            with sending_errors("compiling a grammar"):
                grammar = unpack_grammar(request.packed)
                num_bytes = await self._worker_thread.worker.compile_grammar(request.id, grammar)
            await stream.send_message(pb.GrammarSize(at_most=num_bytes))

    async def EvictGrammar(self, stream: Stream[pb.Grammar, pb.Nothing]) -> None:
        async for request in stream:
            self._worker_thread.worker.evict_grammar(request.id)
            await stream.send_message(pb.Nothing())

    async def LoadAdapter(self, stream: Stream[pb.Adapter, pb.AdapterSize]) -> None:
        adapter_slot, payload = await join_adapter(stream)
        with sending_errors("loading an adapter"):
            num_bytes = await asyncio.to_thread(
                self._worker_thread.worker.load_adapter, adapter_slot, payload
            )
        await stream.send_message(pb.AdapterSize(used=num_bytes))

    async def EvictAdapter(self, stream: Stream[pb.Adapter, pb.Nothing]) -> None:
        async for request in stream:
            with sending_errors("evicting an adapter"):
                await asyncio.to_thread(self._worker_thread.worker.evict_adapter, request.slot)
            await stream.send_message(pb.Nothing())

    async def Heartbeat(self, stream: Stream[pb.Nothing, pb.Pulse]) -> None:
        async for _ in stream:
            await stream.send_message(pb.Pulse(dropped_log_lines=logs.take_num_dropped()))

    async def EncodeImage(self, stream: Stream[pb.Image, pb.Nothing]) -> None:
        packed = bytearray()
        async for message in stream:
            packed += message.piece
        with sending_errors("encoding an image"):
            await self._worker_thread.encode_image(unpack_image(packed))
        await stream.send_message(pb.Nothing())

    async def _read_plans(self, stream: Stream[pb.Plan, pb.Result]) -> None:
        async for message in stream:
            plan = unpack_plan(message.packed)
            self._worker_thread.submit(plan)
            if plan.freed_slots or plan.admits:
                self._trace(plan)

    def _trace(self, plan: StepPlan) -> None:
        """Keeps a span open while a request holds a slot. One for each step would cost too much."""
        for slot in plan.freed_slots:
            self._spans.pop(slot, tracing.NO_SPAN).end()
        for admit in plan.admits:
            if admit.traceparent:
                attributes = {
                    "batch_size": len(plan.rows),
                    "slot": admit.slot,
                    "cached_tokens": admit.num_cached_tokens,
                }
                self._spans[admit.slot] = tracing.start(
                    "batch", attributes, parent=admit.traceparent
                )
