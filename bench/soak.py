"""A soak test of a server that it starts on the loopback: overload, disconnects, killed shards.

Each answer must equal the one that the same request got on the idle server.
"""

import argparse
import asyncio
import json
import random
import sys
import tempfile
import time
from collections import Counter
from typing import Any

import aiohttp
import psutil
import uvloop

from tests.support.server import Server, serve, wait_for
from tests.support.tiny import make_tiny
from tgi_py.cli.bench.report import Table

MAX_CONCURRENT_REQUESTS = 16
NUM_CLIENTS = 10 * MAX_CONCURRENT_REQUESTS
NUM_DISTINCT_REQUESTS = 200
MIN_KILLS = 2
DISCONNECT_SHARE = 0.2  # of the streams
BACK_OFF_SECONDS = 0.4
READ_TIMEOUT_SECONDS = 120  # a request that receives nothing for this long counts as lost
MAX_GROWTH = 1.1  # of memory and open files, from the run's first half to its last quarter

Body = dict[str, Any]


def mixed_request(rng: random.Random) -> Body:
    """A random request: greedy, sampled, with a stop string or a grammar. Many share a prefix."""
    words = ["the", "user", "asks", "a", "small", "model", "one", "two", "three"]
    prompt = "Once upon a time there was a small model. " * rng.randrange(4)
    prompt += " ".join(rng.choices(words, k=rng.randint(1, 12)))
    sampling = rng.choice(
        [
            {},
            {"do_sample": True, "seed": rng.randrange(1 << 32), "top_p": 0.9},
            {"repetition_penalty": 1.3, "stop": ["e"]},
            {"grammar": {"type": "regex", "value": "[a-z ]{3,40}"}},
        ]
    )
    parameters = {"max_new_tokens": rng.randint(1, 24), "details": True, **sampling}
    return {"inputs": prompt, "parameters": parameters}


class Soak:
    """One soak run: the clients, the shard killer, and the counts of what happened."""

    def __init__(self, server: Server, requests: int) -> None:
        self.server = server
        self.counts: Counter[str] = Counter()
        self.samples: list[tuple[int, int]] = []  # memory and open files of all the processes
        self._min_completed = requests
        self._rng = random.Random(0)
        self._bodies = [mixed_request(self._rng) for _ in range(NUM_DISTINCT_REQUESTS)]
        answers = (server.post("/generate", body).json for body in self._bodies)
        self._expected = [answer["details"]["tokens"] for answer in answers]

    async def run(self, kill_seconds: float, most_seconds: float) -> None:
        timeout = aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            self.server.url, connector=connector, timeout=timeout
        ) as session:
            background = [
                asyncio.create_task(job)
                for job in (self._kill_shards(kill_seconds), self._sample_resources())
            ]
            deadline = time.monotonic() + most_seconds
            await asyncio.gather(*(self._client(session, deadline) for _ in range(NUM_CLIENTS)))
            for task in background:
                task.cancel()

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
        streamed = self._rng.random() < 0.5
        path = "/generate_stream" if streamed else "/generate"
        async with session.post(path, json=self._bodies[index]) as response:
            if response.status != 200:
                return "refused" if response.status == 429 else "lost"
            if not streamed:
                tokens = (await response.json())["details"]["tokens"]
            elif self._rng.random() < DISCONNECT_SHARE:
                response.close()
                return "cancelled"
            else:
                lines = [line async for line in response.content if line.startswith(b"data:")]
                events = [json.loads(line[5:]) for line in lines]
                if not events[-1].get("details"):
                    return "lost"
                tokens = [event["token"] for event in events]
        return "completed" if tokens == self._expected[index] else "wrong"

    async def _kill_shards(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            for shard in self.server.shards():
                shard.kill()
                self.counts["kills"] += 1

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


def report(soak: Soak, requests: int) -> bool:
    """Prints the table of results, and returns whether every goal was met."""
    counts, memory, files = soak.counts, soak.growth(0), soak.growth(1)
    returned, tracebacks = soak.all_blocks_freed(), soak.server.log.count("Traceback")
    rows = [
        ("Requests completed", counts["completed"], requests, counts["completed"] >= requests),
        ("Requests lost", counts["lost"], 0, not counts["lost"]),
        ("Answers that were wrong", counts["wrong"], 0, not counts["wrong"]),
        ("Requests refused with 429", counts["refused"], "some", counts["refused"] > 0),
        ("Requests cancelled", counts["cancelled"], "some", counts["cancelled"] > 0),
        ("Shards killed", counts["kills"], MIN_KILLS, counts["kills"] >= MIN_KILLS),
        ("Peak memory, late over early", f"{memory:.2f}", MAX_GROWTH, memory <= MAX_GROWTH),
        ("Open files, late over early", f"{files:.2f}", MAX_GROWTH, files <= MAX_GROWTH),
        ("Tracebacks in the log", tracebacks, 0, not tracebacks),
        ("Every block returned", returned, True, returned),
    ]
    table = Table(["Soak".ljust(28), "Measured", "Goal", "Met"])
    for name, measured, goal, met in rows:
        table.add([name, measured, goal, "yes" if met else "NO"])
    return all(met for *_, met in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", help="by default a tiny random Llama, on the real kernels")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kill-seconds", type=float, default=30)
    parser.add_argument("--most-seconds", type=float, default=500)
    options = parser.parse_args()
    flags = ("--device", "cpu", "--log-level", "warn")
    limit = ("--max-concurrent-requests", MAX_CONCURRENT_REQUESTS)
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(options.model_id or make_tiny(folder), *flags, *limit) as server,
    ):
        soak = Soak(server, options.requests)
        uvloop.run(soak.run(options.kill_seconds, options.most_seconds))
        sys.exit(not report(soak, options.requests))


if __name__ == "__main__":
    main()
