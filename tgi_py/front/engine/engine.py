"""What an API talks to: requests go in, and streams of tokens come out."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from time import monotonic
from typing import Self

from msgspec.structs import replace

from tgi_py.errors import Fault, InvalidRequest, Overloaded, RequestError, Unavailable
from tgi_py.front.engine.generation import Generation
from tgi_py.front.engine.info import EngineInfo, length_limits
from tgi_py.front.engine.prompt_encoder import PromptEncoder
from tgi_py.front.engine.step_loop import StepLoop
from tgi_py.front.engine.supervisor import SHUTTING_DOWN, Supervisor
from tgi_py.front.lora.registry import LoraLease, LoraRegistry, merged_adapter
from tgi_py.front.shards.hosts import RemoteHosts
from tgi_py.front.shards.process import LocalShards
from tgi_py.front.startup.preflight import ModelDownload, preflight
from tgi_py.front.text.detokenizer import Detokenizer
from tgi_py.protocol.load import LoadRequest
from tgi_py.protocol.packing import check_packable
from tgi_py.protocol.request import Grammar, Request
from tgi_py.protocol.worker import Capabilities
from tgi_py.settings import Settings
from tgi_py.settings.notices import ineffective_flags
from tgi_py.system.tasks import cancel_and_wait, run_with_watchdogs
from tgi_py.telemetry import tracing
from tgi_py.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Engine:
    """Get one from `Engine.start`."""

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
                traces=span is not tracing.NO_SPAN,
            ):
                log.warning("%s", notice)
            yield engine

    @classmethod
    async def _load(cls, settings: Settings, local: LocalShards, stack: AsyncExitStack) -> Self:
        here = len(local.processes)
        world = max(here, settings.world_size or here)
        hosts = RemoteHosts(settings, world - here) if world > here else None
        if hosts:
            await hosts.open()
            stack.callback(hosts.close)
        model = await preflight(settings, shards=world, local_shards=here)
        stack.push_async_callback(model.close)
        text = await asyncio.to_thread(PromptEncoder, model.files)

        began = monotonic()
        shards = Supervisor(await _describe_load(model, text, world), local, hosts)
        stack.callback(shards.close)
        capabilities = await run_with_watchdogs(shards.start(), model.wait())
        await model.wait()  # with no cache, the hashes may pass after the shards load
        log.info("%s", capabilities.summary)
        engine = cls(model, text, shards, capabilities, world)
        stack.push_async_callback(engine._close)
        await run_with_watchdogs(engine.adapters.start(capabilities), engine.wait_closed())
        model.ready(load=monotonic() - began)
        return engine

    def __init__(
        self,
        model: ModelDownload,
        text: PromptEncoder,
        shards: Supervisor,
        capabilities: Capabilities,
        world_size: int,
    ) -> None:
        self.settings = settings = model.settings
        self.text = text
        inputs, total = length_limits(settings, capabilities)
        self.info = EngineInfo(
            model_id=settings.model_id,
            model_sha=model.commit,
            pipeline_tag=model.pipeline_tag,
            dtype=capabilities.dtype,
            device=capabilities.device,
            shards=world_size,
            vocab_size=capabilities.vocab_size,
            adapter_slots=capabilities.adapter_slots,
            max_input_tokens=inputs,
            max_total_tokens=total,
            max_batch_total_tokens=capabilities.blocks * capabilities.block_size,
            max_batch_prefill_tokens=capabilities.max_step_tokens,
        )
        self.metrics = Metrics(settings.mode, inputs, total)
        self.adapters = LoraRegistry(settings, shards, model.config)

        self._shards = shards
        self._continues_prompt = not json.loads(model.config).get("is_encoder_decoder")
        self._driver = StepLoop(capabilities, self.metrics)
        self._live: dict[Generation, LoraLease | None] = {}
        self._refusal = ""  # why no request is taken any more
        self._failure: Exception | None = None
        self._closed = asyncio.Event()
        self._waiting_turn, self._room_freed = asyncio.Lock(), asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def healthy(self) -> bool:
        """Whether a request would be served now: not during a restart or a drain."""
        return self._shards.serving and not self._refusal

    def check_room(self, count: int = 1) -> None:
        """Refuses at once what `submit` would refuse, before any work is spent on it."""
        if self._refusal:
            raise Unavailable(self._refusal)
        if len(self._live) + count > self.settings.max_concurrent_requests:
            raise Overloaded("Model is overloaded")

    async def submit(self, request: Request) -> Generation:
        return (await self.submit_all([request]))[0]

    async def submit_all(self, requests: Sequence[Request], wait: bool = False) -> list[Generation]:
        """Queues all or none, with grammars and adapters ready. Raises `RequestError`.

        With `wait`, a full engine makes the caller wait its turn instead of raising `Overloaded`.
        """
        if wait:
            await self._wait_for_room(len(requests))
        self.check_room(len(requests))
        lengths = [self.info.check(request) for request in requests]
        for request in requests:
            check_packable(request)
        generations = list(map(self._open, requests, lengths))
        try:
            for grammar in {request.grammar for request in requests if request.grammar}:
                await self._compile(grammar)
            for generation in generations:
                await self._queue(generation)
        except BaseException:
            for generation in generations:
                generation.cancel()
            raise
        return generations

    def drain(self, seconds: float | None = None) -> None:
        """Takes no more requests. Those in hand get `seconds`, or else the graceful timeout."""
        if seconds is None:
            seconds = self.settings.graceful_termination_timeout
        log.info("Draining %d request(s), for at most %g s", len(self._live), seconds)
        self._refusal = SHUTTING_DOWN
        asyncio.get_running_loop().call_later(seconds, self._stop, SHUTTING_DOWN)
        self._close_if_idle()

    async def wait_closed(self) -> None:
        """Returns when a drain is over. Raises `Fault` if the shards cannot be kept alive."""
        await self._closed.wait()
        if self._failure:
            raise self._failure

    async def _wait_for_room(self, count: int) -> None:
        """Callers are served in order, so that small requests cannot starve a large one."""
        async with self._waiting_turn:
            while self._live and len(self._live) + count > self.settings.max_concurrent_requests:
                self._room_freed.clear()
                await self._room_freed.wait()

    def _open(self, request: Request, max_new_tokens: int) -> Generation:
        tokenizer = self.text.tokenizer
        before = request.prompt if self._continues_prompt else ()
        detokenizer = Detokenizer(tokenizer, before, request.stop, request.keep_stop)
        eos_token_ids = () if request.ignore_eos else tokenizer.eos_token_ids
        generation = Generation(request, max_new_tokens, eos_token_ids, detokenizer, self._retire)
        self._live[generation] = None
        return generation

    async def _compile(self, grammar: Grammar) -> None:
        if self.settings.disable_grammar_support:
            raise InvalidRequest("grammar is not supported", field="grammar")
        try:
            await self._shards.compile_grammar(grammar)
        except Fault as fault:
            raise RequestError(f"the grammar could not be compiled: {fault.problem}") from None

    async def _queue(self, generation: Generation) -> None:
        lease = await self.adapters.acquire(generation.request.adapter)
        if generation.error:  # the engine stopped meanwhile
            if lease:
                lease.release()
            raise generation.error
        if lease:
            self._live[generation] = lease
            generation.sequence.adapter_slot = lease.slot
            generation.sequence.adapter_key = lease.digest
        self._driver.add(generation)

    def _retire(self, generation: Generation) -> None:
        self._driver.retire(generation)
        if lease := self._live.pop(generation):
            self._driver.when_landed(lease.release)
        self._room_freed.set()
        self._close_if_idle()

    async def _run(self) -> None:
        restarts = self.metrics.shard_restart_count
        try:
            await self._shards.run(self._driver, self._restore_adapters, restarts)
        except Exception as error:
            self._failure = error
            self._shards.close()
            self._stop(error.problem if isinstance(error, Fault) else "the engine failed")

    async def _restore_adapters(self) -> None:
        lost = await self.adapters.restore()
        for generation, lease in list(self._live.items()):
            if lease and lease.slot in lost:
                generation.end(RequestError("the adapter could not be loaded after a restart"))

    def _stop(self, reason: str) -> None:
        self._refusal = reason
        for generation in list(self._live):
            generation.end(Unavailable(reason))
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._refusal and not self._live:
            self._closed.set()

    async def _close(self) -> None:
        self._stop(SHUTTING_DOWN)
        await cancel_and_wait([self._task])
        await self.adapters.close()


async def _describe_load(model: ModelDownload, text: PromptEncoder, world_size: int) -> LoadRequest:
    # Other hosts fetch by these settings: they need the very commit, and none of the keys.
    revision = model.commit or model.settings.revision
    return LoadRequest(
        settings=replace(
            model.settings, revision=revision, api_key=None, admin_key=None, shard_secret=None
        ),
        config=model.config,
        checkpoint=model.checkpoint,
        tokenizer=text.tokenizer.json,
        eos_token_ids=text.tokenizer.eos_token_ids,
        merged_adapter=await merged_adapter(model.settings, model.config),
        world_size=world_size,
    )
