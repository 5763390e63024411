"""A real shard that gets one core, as it does when other work keeps the rest busy."""

import os
import sys

import pytest

from tests.support.caps import MIB, serve_capped
from tests.support.completions import generate

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="it sets an affinity mask"),
]


def test_two_threads_on_one_core_quantise_with_little_more_work_than_one(smollm):
    """It compares CPU time, which counts a thread that spins while the other has no core."""
    flags = ("--device", "cpu", "--quantize", "int8", "--packed-cache-size", 0)
    options = {"prefix": ("taskset", "-c", str(min(os.sched_getaffinity(0))))}

    def start(*more):
        with serve_capped(smollm, *flags, *more, **options, max_bytes=2000 * MIB) as server:
            seconds = sum(server.shards()[0].cpu_times()[:2])
            return seconds, generate(server, "Hello", 8), server.log

    start()  # compiles the kernels, if no start has yet
    one, answer, log = start()
    assert "(1 thread)" in log
    two, same_answer, log = start("--threads", 2)
    assert "(2 threads)" in log and same_answer == answer
    assert two < 2 * one
