"""Overload, disconnects, hostile callers, an unread log and killed shards, all at once.

Each answer must equal the one that the same request got on the idle server. Shards are killed
only in the first half of the run, so that the second shows whether one shard's memory levels off.
"""

import asyncio
import json
import random
import statistics
import time
from collections import Counter
from typing import Any, BinaryIO, NamedTuple

import aiohttp
import psutil

from bench.soak import hostile
from bench.soak.workload import Case, answer_of, random_case
from tests.support.caps import descendants, private_bytes
from tests.support.server import Server, wait_for
from tgi_py.system.tasks import cancel_and_wait

MAX_CONCURRENT_REQUESTS = 16
NUM_CLIENTS = 10 * MAX_CONCURRENT_REQUESTS
NUM_DISTINCT_REQUESTS = 200
NUM_KILLS = 3
DISCONNECT_SHARE = 0.2  # of the streams
BACK_OFF_SECONDS = 2.0  # at most, so that the mean is the server's `Retry-After`
READ_TIMEOUT_SECONDS = 120  # a request that receives nothing for this long counts as lost
LOG_READ_SECONDS = 60  # between reads of the log's pipe, which fills in a few


class Sample(NamedTuple):
    """What the server holds at one moment. Memory is in bytes, without mapped files."""

    progress: float  # the share of the run that has passed
    front: int
    shard: int
    sandboxes: int
    open_files: int  # of the front


class Churn:
    """One run: the clients, the shard killer, and the counts of what happened."""

    def __init__(self, server: Server, key: dict[str, str], log: BinaryIO) -> None:
        """`log` is the server's log, as a pipe that does not block."""
        self.server = server
        self.counts: Counter[str] = Counter()
        self.completed_kinds: Counter[str] = Counter()
        self.hostile_outcomes: Counter[str] = Counter()
        self.samples: list[Sample] = []
        self._key, self._log = key, log
        self._rng = random.Random(0)
        sees = server.get("/info").json["supports_images"]
        self._cases = [random_case(self._rng, sees) for _ in range(NUM_DISTINCT_REQUESTS)]
        self._expected: list[Any] = []

    async def run(self, seconds: float) -> None:
        async with aiohttp.ClientSession(
            self.server.url,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS),
            headers=self._key,
        ) as session:
            for case in self._cases:
                async with session.post(case.path, json=case.body, raise_for_status=True) as reply:
                    self._expected.append(await _read_answer(case, reply))
            jobs = (
                self._kill_shards(seconds / 2 / (NUM_KILLS + 1)),
                self._sample_resources(seconds),
                self._read_log_seldom(),
                hostile.harass(self.server, self._key, self.hostile_outcomes),
            )
            background = list(map(asyncio.create_task, jobs))
            deadline = time.monotonic() + seconds
            await asyncio.gather(*(self._client(session, deadline) for _ in range(NUM_CLIENTS)))
            await cancel_and_wait(background)
        self._read_log()

    def late_levels(self, field: str) -> tuple[float, float]:
        """The medians of a field of `Sample`, in the run's third quarter and in its last."""
        third = [getattr(each, field) for each in self.samples if 0.5 <= each.progress < 0.75]
        last = [getattr(each, field) for each in self.samples if each.progress >= 0.75]
        return statistics.median(third), statistics.median(last)

    def all_blocks_freed(self) -> bool:
        try:
            return wait_for(lambda: self.server.metrics()["tgi_kv_cache_usage"] == 0, 30)
        except AssertionError:
            return False

    async def _client(self, session: aiohttp.ClientSession, deadline: float) -> None:
        while time.monotonic() < deadline:
            try:
                outcome = await self._request(session, self._rng.randrange(NUM_DISTINCT_REQUESTS))
            except (aiohttp.ClientError, TimeoutError):
                outcome = "lost"
            self.counts[outcome] += 1
            if outcome in ("refused", "lost"):
                await asyncio.sleep(BACK_OFF_SECONDS * self._rng.random())

    async def _request(self, session: aiohttp.ClientSession, index: int) -> str:
        """Sends one request, and returns the name of its outcome."""
        case = self._cases[index]
        async with session.post(case.path, json=case.body) as response:
            if response.status == 429:
                return "refused"
            if response.status != 200:
                print(f"Lost a request ({case.kind}): {await response.text()}")
                return "lost"
            if case.body["stream"] and self._rng.random() < DISCONNECT_SHARE:
                response.close()
                return "cancelled"
            answer = await _read_answer(case, response)
        if answer is None or answer != self._expected[index]:
            print(f"Request {index} ({case.kind}) got {str(answer)[:200]}")
            return "lost" if answer is None else "wrong"
        self.completed_kinds[case.kind] += 1
        return "completed"

    async def _kill_shards(self, seconds: float) -> None:
        for _ in range(NUM_KILLS):
            await asyncio.sleep(seconds)
            for shard in self.server.shards():
                shard.kill()
                self.counts["kills"] += 1

    async def _read_log_seldom(self) -> None:
        while True:
            await asyncio.sleep(LOG_READ_SECONDS)
            self._read_log()

    def _read_log(self) -> None:
        self.counts["tracebacks"] += (self._log.read() or b"").count(b"Traceback")

    async def _sample_resources(self, seconds: float) -> None:
        front, began = psutil.Process(self.server.process.pid), time.monotonic()
        while True:
            await asyncio.sleep(0.5)
            shards = self.server.shards()
            sandboxes = [each for shard in shards for each in descendants(shard)]
            memory = private_bytes(front), private_bytes(*shards), private_bytes(*sandboxes)
            progress = (time.monotonic() - began) / seconds
            self.samples.append(Sample(progress, *memory, front.num_fds()))


async def _read_answer(case: Case, response: aiohttp.ClientResponse) -> Any:
    if not case.body["stream"]:
        whole = await response.json()
        return answer_of(whole if isinstance(whole, list) else [whole])
    lines = [line[5:].strip() async for line in response.content if line.startswith(b"data:")]
    return answer_of([json.loads(line) for line in lines if line != b"[DONE]"])
