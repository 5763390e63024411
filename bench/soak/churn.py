"""Overload, disconnects, hostile callers, an unread log and killed shards, all at once.

Each answer must equal the one that the same request got on the idle server.
"""

import asyncio
import json
import random
import time
from collections import Counter
from typing import Any, BinaryIO

import aiohttp
import psutil

from bench.soak import hostile
from bench.soak.workload import Case, answer_of, random_case
from tests.support.server import Server, wait_for
from tgi_py.system.tasks import cancel_and_wait

MAX_CONCURRENT_REQUESTS = 16
NUM_CLIENTS = 10 * MAX_CONCURRENT_REQUESTS
NUM_DISTINCT_REQUESTS = 200
MIN_KILLS = 2
DISCONNECT_SHARE = 0.2  # of the streams
BACK_OFF_SECONDS = 0.4
READ_TIMEOUT_SECONDS = 120  # a request that receives nothing for this long counts as lost
LOG_READ_SECONDS = 60  # between reads of the log's pipe, which fills in a few


class Churn:
    """One run: the clients, the shard killer, and the counts of what happened."""

    def __init__(self, server: Server, key: dict[str, str], log: BinaryIO, requests: int) -> None:
        """`log` is the server's log, as a pipe that does not block."""
        self.server = server
        self.counts: Counter[str] = Counter()
        self.completed_kinds: Counter[str] = Counter()
        self.hostile_outcomes: Counter[str] = Counter()
        self.samples: list[tuple[int, int]] = []  # memory and open files of all the processes
        self._key, self._log = key, log
        self._min_completed = requests
        self._rng = random.Random(0)
        sees = server.get("/info").json["supports_images"]
        self._cases = [random_case(self._rng, sees) for _ in range(NUM_DISTINCT_REQUESTS)]
        self._expected: list[Any] = []

    async def run(self, kill_seconds: float, most_seconds: float) -> None:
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
                self._kill_shards(kill_seconds),
                self._sample_resources(),
                self._read_log_seldom(),
                hostile.harass(self.server, self._key, self.hostile_outcomes),
            )
            background = list(map(asyncio.create_task, jobs))
            deadline = time.monotonic() + most_seconds
            await asyncio.gather(*(self._client(session, deadline) for _ in range(NUM_CLIENTS)))
            await cancel_and_wait(background)
        self._read_log()

    def growth(self, index: int) -> float:
        """The late peak over the early peak, of memory (index 0) or open files (index 1)."""
        quarter = max(1, len(self.samples) // 4)
        values = [sample[index] for sample in self.samples]
        return max(values[-quarter:]) / max(values[: 2 * quarter])

    def all_blocks_freed(self) -> bool:
        try:
            return wait_for(lambda: self.server.metrics()["tgi_kv_cache_usage"] == 0, 30)
        except AssertionError:
            return False

    def _is_done(self) -> bool:
        return self.counts["completed"] >= self._min_completed and self.counts["kills"] >= MIN_KILLS

    async def _client(self, session: aiohttp.ClientSession, deadline: float) -> None:
        while not self._is_done() and time.monotonic() < deadline:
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
        while True:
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

    async def _sample_resources(self) -> None:
        """Keeps a sample only while requests complete, so never one of a half-loaded shard."""
        front = psutil.Process(self.server.process.pid)
        while True:
            before = self.counts["completed"]
            await asyncio.sleep(0.25)
            try:
                processes = [front, *self.server.shards()]
                sample = sum(p.memory_info().rss for p in processes), front.num_fds()
            except psutil.NoSuchProcess:
                continue
            if self.counts["completed"] > before:
                self.samples.append(sample)


async def _read_answer(case: Case, response: aiohttp.ClientResponse) -> Any:
    if not case.body["stream"]:
        whole = await response.json()
        return answer_of(whole if isinstance(whole, list) else [whole])
    lines = [line[5:].strip() async for line in response.content if line.startswith(b"data:")]
    return answer_of([json.loads(line) for line in lines if line != b"[DONE]"])
