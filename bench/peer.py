"""llama.cpp's server, as the CPU's peer. docs/performance.md says how it is built."""

import subprocess
import tempfile
import urllib.request
from argparse import ArgumentParser, Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from bench.rounds import model_id, model_name
from bench.workloads import completion
from tests.support.server import free_port, serve, wait_for
from tgi_py.cli.bench.client import Client, connect
from tgi_py.system.memory import usable_cores

GGUF_TYPES = {"16-bit": "F16", "int8": "Q8_0", "int4": "Q4_0"}


def add_peer_options(parser: ArgumentParser) -> None:
    parser.add_argument("peer", type=Path, help="llama.cpp's build folder, with bin/llama-server")
    parser.add_argument("--gguf", type=Path, help="the folder of its models; PEER/../gguf")


@asynccontextmanager
async def ours(options: Namespace, weights: str) -> AsyncIterator[Client]:
    rounding = () if weights == "16-bit" else ("--quantize", weights)
    async with our_server(model_id(options), *rounding) as client:
        yield client


@asynccontextmanager
async def our_server(model: str | Path, *extra: str) -> AsyncIterator[Client]:
    flags = ("--device", "cpu", "--threads", usable_cores(), "--speculate", 0, *extra)
    with serve(model, *flags) as server:
        async with connect(server.url) as client:
            await client.stream(completion(32, 4, 1))
            yield client


@asynccontextmanager
async def theirs(
    options: Namespace, weights: str, flash: str, slots: int, length: int, *extra: str | Path
) -> AsyncIterator[Client]:
    folder = options.gguf or options.peer.parent / "gguf"
    model = folder / f"{model_name(options)}-{GGUF_TYPES[weights]}.gguf"
    async with llama_server(options.peer, model, flash, slots, length, *extra) as client:
        yield client


@asynccontextmanager
async def llama_server(
    peer: Path, model: Path, flash: str, slots: int, length: int, *extra: str | Path
) -> AsyncIterator[Client]:
    """It has room for just `slots` sequences of `length` tokens, which suits it best."""
    program = peer / "bin" / "llama-server"
    for path in (program, model):
        if not path.exists():
            raise SystemExit(f"{path} is missing: docs/performance.md says how to make it")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"-t {usable_cores()} -fa {flash} -np {slots} -c {slots * length} --cache-ram 0"
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
    command += extra
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        try:
            wait_for(lambda: process.poll() is not None or _healthy(url))
            if process.poll() is not None:
                log.seek(0)
                raise SystemExit(f"llama-server exited:\n{log.read().decode()[-2000:]}")
            async with connect(url) as client:
                await client.stream(completion(32, 4, 1))
                yield client
        finally:
            process.terminate()


def _healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False
