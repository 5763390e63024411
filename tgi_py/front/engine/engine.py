"""The engine, which every API and the library call: requests in, streams of tokens out."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from time import monotonic
from typing import Self

from tgi_py.errors import Fault, InvalidRequest, Overloaded, Unavailable
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.grammar_cache import GrammarCache
from tgi_py.front.engine.image_checks import check_images
from tgi_py.front.engine.info import EngineInfo, length_limits
from tgi_py.front.engine.leases import Leases
from tgi_py.front.engine.pooling import Pooled, check_pooling, pooled_result, with_padding_counted
from tgi_py.front.engine.prompt_encoder import PromptEncoder
from tgi_py.front.engine.sampling_defaults import read_sampling_defaults
from tgi_py.front.engine.step_loop import StepLoop
from tgi_py.front.engine.supervisor import SHUTTING_DOWN, Supervisor
from tgi_py.front.lora.registry import LoraRegistry
from tgi_py.front.lora.slots import MergedLora
from tgi_py.front.shards.hosts import RemoteHosts
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.startup.load_request import build_load_request
from tgi_py.front.startup.model import ResolvedModel
from tgi_py.front.startup.preflight import preflight
from tgi_py.front.text.detokenizer import Detokenizer
from tgi_py.protocol.packing import check_packable
from tgi_py.protocol.request import LoraRequest, Request
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.settings.notices import ineffective_flags
from tgi_py.specs.pooling import TaskKind
from tgi_py.system.tasks import cancel_and_wait, run_with_watchdogs
from tgi_py.telemetry import tracing
from tgi_py.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

# How many steps' tokens one call of `pool` may have queued: enough to keep the pipeline full,
# and few enough that a query does not wait behind another client's whole corpus.
_POOLING_STEPS_AHEAD = 4


class Engine:
    """Serves one model: validates and admits requests, and owns the step loop and the shards.

    Get one from `Engine.start`.
    """

    @classmethod
    @asynccontextmanager
    async def start(cls, settings: Settings, local: LocalShards) -> AsyncIterator[Self]:
        """Resolves, fetches and loads the model. Raises `Fault`."""
        async with AsyncExitStack() as stack:
            with tracing.span("start", {"gen_ai.request.model": settings.model_id}) as span:
                engine = await cls._load(settings, local, stack)
            for notice in ineffective_flags(
                settings,
                gpu=engine.info.device == "cuda",
                other_hosts=engine.info.shards > len(local.processes),
                adapters=engine.info.adapter_slots > 0,
                pools=engine.info.task.kind is not TaskKind.GENERATE,
                traces=span is not tracing.NO_SPAN,
                images=engine.text.images.processor is not None,
            ):
                log.warning("%s", notice)
            yield engine

    @classmethod
    async def _load(cls, settings: Settings, local: LocalShards, stack: AsyncExitStack) -> Self:
        num_local_shards = len(local.processes)
        world_size = max(num_local_shards, settings.world_size or num_local_shards)
        hosts = (
            RemoteHosts(settings, world_size - num_local_shards)
            if world_size > num_local_shards
            else None
        )
        if hosts:
            await hosts.open()
            stack.callback(hosts.close)
        model, download = await preflight(settings, world_size, num_local_shards)
        stack.push_async_callback(download.close)
        text = await asyncio.to_thread(PromptEncoder, model.files, model)

        load_start = monotonic()
        load = await build_load_request(model, download, text.tokenizer, world_size)
        shards = Supervisor(load, download, local, hosts)
        stack.callback(shards.close)
        capabilities = await run_with_watchdogs(shards.start(), download.wait())
        await download.wait()  # streamed weights may still be being verified
        log.info("%s", capabilities.summary)
        engine = cls(model, text, shards, capabilities, world_size)
        stack.push_async_callback(engine._close)
        await run_with_watchdogs(engine.adapters.start(capabilities), engine.wait_closed())
        download.log_ready(load=monotonic() - load_start)
        return engine

    def __init__(
        self,
        model: ResolvedModel,
        text: PromptEncoder,
        shards: Supervisor,
        capabilities: Capabilities,
        world_size: int,
    ) -> None:
        self.settings = settings = model.settings
        self.text = text
        self.payload_limit = (
            settings.image_payload_limit if text.images.processor else settings.payload_limit
        )
        max_input_tokens, max_total_tokens = length_limits(settings, capabilities, model.task)
        text.max_tokens = max(text.max_tokens, max_total_tokens)
        self.sampling_defaults = read_sampling_defaults(model.files, settings)
        names = (*settings.served_model_name, settings.model_id)
        self.info = EngineInfo(
            model_id=names[0],
            model_names=names,
            model_sha=model.commit,
            pipeline_tag=model.pipeline_tag,
            dtype=capabilities.dtype,
            device=capabilities.device,
            shards=world_size,
            vocab_size=capabilities.vocab_size,
            adapter_slots=capabilities.adapter_slots,
            max_input_tokens=max_input_tokens,
            max_total_tokens=max_total_tokens,
            max_batch_total_tokens=capabilities.blocks * capabilities.block_size,
            max_batch_prefill_tokens=capabilities.max_step_tokens,
            task=replace(model.task, max_length=min(model.task.max_length, max_input_tokens)),
        )
        self.metrics = Metrics(settings.mode, max_input_tokens, max_total_tokens)
        self.adapters = LoraRegistry(settings, shards, model.spec)

        self._shards = shards
        self._vision = model.spec.vision if model.spec else None
        self._continues_prompt = not model.is_encoder_decoder
        self._step_loop = StepLoop(capabilities, self.metrics)
        self._grammars = GrammarCache(shards)
        self._leases = Leases(self.adapters, self._grammars)
        self._in_flight: set[Generation] = set()
        self._num_pool_calls = self._num_pool_inputs = 0  # the inputs are among `_in_flight`
        self._preparing: set[object] = set()  # see `admit`
        self._stopped = False
        self._refusal_reason = ""  # why new requests are refused; empty while they are accepted
        self._failure: Exception | None = None
        self._closed = asyncio.Event()
        self._admission_lock, self._request_finished = asyncio.Lock(), asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        """Whether a request would be served now: not during a restart or a drain."""
        return self._shards.serving and not self._refusal_reason

    def check_room(self, num_requests: int = 1, ticket: object = None) -> None:
        """Refuses at once what `submit_all` would refuse, before any work is spent on it."""
        is_admitted = ticket in self._preparing
        if self._refusal_reason and (self._stopped or not is_admitted):
            raise Unavailable(self._refusal_reason)
        if self._num_requests - is_admitted + num_requests > self.settings.max_concurrent_requests:
            raise Overloaded("Model is overloaded")

    def admit(self, ticket: object) -> None:
        """Holds a place for a request while its prompt is prepared. A drain waits for it too.

        Pass the same `ticket` to `submit_all` or `pool`, and in any case to `leave`.
        """
        self.check_room(1, ticket)
        self._preparing.add(ticket)

    def leave(self, ticket: object) -> None:
        if ticket in self._preparing:
            self._preparing.remove(ticket)
            self._request_finished.set()
            self._close_if_idle()

    async def submit_all(
        self,
        requests: Sequence[Request],
        wait: bool = False,
        ticket: object = None,
        lora: MergedLora | None = None,
    ) -> list[Generation]:
        """Queues all or none, with grammars and adapters ready. Raises `RequestError`.

        With `wait`, a full engine makes the caller wait its turn instead of raising `Overloaded`.
        `lora` is the adapter of all the requests, if the caller has already looked it up.
        """
        if wait:
            await self._wait_for_capacity(len(requests))
        self.check_room(len(requests), ticket)
        lengths = [self.info.check(request) for request in requests]
        for request in requests:
            if request.grammar and self.settings.disable_grammar_support:
                raise InvalidRequest("grammar is not supported", field="grammar")
            check_packable(request)
            check_images(request, self._step_loop.capabilities, self._vision)
        generations = list(map(self._create_generation, requests, lengths))
        self.leave(ticket)
        try:
            for generation in generations:
                await self._leases.acquire_grammar(generation)
            await self._enqueue_all(generations, lora)
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise
        return generations

    async def pool(
        self, requests: Sequence[Request], wait: bool = False, ticket: object = None
    ) -> list[Pooled]:
        """Embeds or classifies any number of inputs, each with `Request.pooling`.

        The call counts as one request towards --max-concurrent-requests, and the options are as
        in `submit_all`. If an input fails or the caller is cancelled, the rest are dropped.
        Raises `RequestError`.
        """
        if wait:
            await self._wait_for_capacity(1)
        self.check_room(1, ticket)
        for request in requests:
            check_pooling(self.info, request)
        queued: deque[Generation] = deque()
        results: list[Pooled] = []
        spare_tokens = _POOLING_STEPS_AHEAD * self.info.max_batch_prefill_tokens
        self._num_pool_calls += 1
        self.leave(ticket)
        try:
            loras = await self._find_adapters(requests)
            for request in requests:
                while spare_tokens <= 0:
                    results.append(await pooled_result(self.info.task, queued[0], len(results)))
                    spare_tokens += len(queued.popleft().request.prompt)
                if self._stopped:
                    raise Unavailable(self._refusal_reason)
                counted = with_padding_counted(self.info.task, request)
                queued.append(self._create_generation(counted, 0))
                spare_tokens -= len(request.prompt)
                await self._enqueue(queued[-1], loras[request.adapter])
            for generation in queued:
                results.append(await pooled_result(self.info.task, generation, len(results)))
            return results
        finally:
            for generation in queued:
                generation.cancel()
            self._num_pool_calls -= 1
            self._request_finished.set()
            self._close_if_idle()

    def drain(self, seconds: float | None = None) -> None:
        """Takes no more requests. Those in flight get `seconds`, or else the graceful timeout."""
        if seconds is None:
            seconds = self.settings.graceful_termination_timeout
        log.info("Draining %d request(s), for at most %g s", self._num_requests, seconds)
        self._refusal_reason = SHUTTING_DOWN
        asyncio.get_running_loop().call_later(seconds, self._stop, SHUTTING_DOWN)
        self._close_if_idle()

    async def wait_closed(self) -> None:
        """Returns when a drain is over. Raises `Fault` if the shards cannot be kept alive."""
        await self._closed.wait()
        if self._failure:
            raise self._failure

    @property
    def _num_requests(self) -> int:
        """Those that count towards --max-concurrent-requests."""
        num_generating = len(self._in_flight) - self._num_pool_inputs
        return num_generating + self._num_pool_calls + len(self._preparing)

    async def _wait_for_capacity(self, num_requests: int) -> None:
        """Callers are served in order, so that small requests cannot starve a large one."""
        async with self._admission_lock:
            while (
                self._num_requests
                and self._num_requests + num_requests > self.settings.max_concurrent_requests
            ):
                self._request_finished.clear()
                await self._request_finished.wait()

    def _create_generation(self, request: Request, max_new_tokens: int) -> Generation:
        """Creates a request's generation, which counts as in flight from now on."""
        tokenizer = self.text.tokenizer
        context = request.prompt if self._continues_prompt and not request.pooling else ()
        detokenizer = Detokenizer(
            tokenizer,
            context,
            request.stop,
            request.keep_stop,
            request.stop_token_ids,
            request.sampling.min_tokens,
        )
        eos_token_ids = () if request.ignore_eos else tokenizer.eos_token_ids
        eos_token_ids += request.stop_token_ids
        generation = Generation(request, max_new_tokens, eos_token_ids, detokenizer, self._retire)
        self._in_flight.add(generation)
        self._num_pool_inputs += request.pooling is not None
        return generation

    async def _find_adapters(
        self, requests: Sequence[Request]
    ) -> dict[LoraRequest | None, MergedLora | None]:
        named = {request.adapter for request in requests}
        return {adapter: await self.adapters.find(adapter) for adapter in named}

    async def _enqueue_all(self, generations: list[Generation], lora: MergedLora | None) -> None:
        loras = {} if lora else await self._find_adapters([each.request for each in generations])
        for generation in generations:
            await self._enqueue(generation, lora or loras[generation.request.adapter])

    async def _enqueue(self, generation: Generation, lora: MergedLora | None) -> None:
        """Waits for the request's LoRA slot, then hands the request to the scheduler."""
        await self._leases.acquire_adapter(generation, lora)
        self._step_loop.add(generation)

    def _retire(self, generation: Generation) -> None:
        """Frees a finished request. Its adapter and grammar stay until the steps in flight end."""
        self._step_loop.retire(generation)
        self._step_loop.after_steps_in_flight(self._leases.detach(generation))
        self._in_flight.remove(generation)
        self._num_pool_inputs -= generation.request.pooling is not None
        self._request_finished.set()
        self._close_if_idle()

    async def _run(self) -> None:
        restarts = self.metrics.shard_restart_count
        try:
            await self._shards.run(self._step_loop, self._leases.restore, restarts)
        except Exception as error:
            self._failure = error
            self._shards.close()
            self._stop(error.problem if isinstance(error, Fault) else "the engine failed")

    def _stop(self, reason: str) -> None:
        self._refusal_reason, self._stopped = reason, True
        for generation in list(self._in_flight):
            generation.end(Unavailable(reason))
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        is_busy = self._in_flight or self._num_pool_calls or (self._preparing and not self._stopped)
        if self._refusal_reason and not is_busy:
            self._closed.set()

    async def _close(self) -> None:
        self._stop(SHUTTING_DOWN)
        await cancel_and_wait([self._task])
        await self._grammars.close()
        await self.adapters.close()
