"""Tokens a second and KL divergence on the CPU, in turns with OpenVINO GenAI."""

import argparse
import asyncio
import json
import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer

from bench.peer import GGUF_TYPES, ours
from bench.quantization import CHUNK, TEXT, distributions
from bench.rounds import add_options, model_id, model_name, rounds, verdict
from bench.workloads import SHORT_ROWS, completion
from tests.support.runner import Driver
from tgi_py.cli.bench.client import Body, RequestTiming
from tgi_py.cli.bench.report import Table

GOALS = {
    "16-bit": {"one": 2, "prompt": 1.4, "crowd": 1.8},
    "int8": {"one": 1.8, "prompt": 2.2, "crowd": 2},
    "int4": {"one": 2.1, "prompt": 2.5, "crowd": 2.2},
}


class Worker:
    """A process of `worker.py`. It can stand in for a `Client`."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def ask(self, question: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(question), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise SystemExit("OpenVINO's process ended")
        return json.loads(answer)

    async def crowd(self, bodies: Iterable[Body], concurrency: int) -> list[RequestTiming]:
        return [RequestTiming(**timing, text="") for timing in self.ask(list(bodies))]

    async def stream(self, body: Body) -> RequestTiming:
        return (await self.crowd([body], 1))[0]


def launch(options: argparse.Namespace, *words: object, **pipes: Any) -> subprocess.Popen[str]:
    # OpenVINO and NNCF send no telemetry if this file in the home folder holds 0, or in CI.
    home = options.peer / "home"
    (home / "intel").mkdir(parents=True, exist_ok=True)
    (home / "intel" / "openvino_telemetry").write_text("0")
    hub = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    env = os.environ | {"HOME": str(home), "HF_HOME": hub, "CI": "true", "NNCF_CI": "1"}
    command = options.peer / "bin" / "python", "-I", Path(__file__).with_name("worker.py"), *words
    return subprocess.Popen(list(map(str, command)), env=env, text=True, **pipes)


def models_folder(options: argparse.Namespace) -> Path:
    return Path(options.peer, model_name(options))


@contextmanager
def theirs(options: argparse.Namespace, job: str, weights: str) -> Iterator[Worker]:
    folder = models_folder(options) / weights
    with launch(options, job, folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield Worker(process)


async def speeds(options: argparse.Namespace) -> None:
    table = Table(["Weights", "Row   ", "tgi-py", "OpenVINO", "Rounds", "Ratio", "Goal", "Met"])
    for weights in options.weights:
        with theirs(options, "generate", weights) as peer:
            await peer.stream(completion(32, 4, 1))
            async with ours(options, weights) as client:
                for row in options.rows:
                    samples = [
                        [await SHORT_ROWS[row][0](side, options.shrink) for side in (client, peer)]
                        for _ in rounds(options)
                    ]
                    we, they = map(median, zip(*samples, strict=True))
                    figures = f"{we:.1f}", f"{they:.1f}", len(samples)
                    table.add([weights, row, *figures, *verdict(we / they, GOALS[weights][row])])


def divergences(options: argparse.Namespace) -> None:
    """Each side's KL divergence from its own 16-bit model, as `bench.quantization` scores it."""
    tokenizer = Tokenizer.from_file(str(models_folder(options) / "16-bit" / "tokenizer.json"))
    chunks = np.reshape(tokenizer.encode(TEXT).ids[: options.chunks * CHUNK], (-1, CHUNK)).tolist()

    def of_ours(weights: str) -> list[torch.Tensor]:
        scheme = None if weights == "16-bit" else weights
        driver = Driver(
            model_id(options), device="cpu", quantize=scheme, max_total_tokens=2 * CHUNK
        )
        return [distributions(driver, chunk) for chunk in chunks]

    def of_theirs(weights: str) -> list[torch.Tensor]:
        with theirs(options, "logits", weights) as peer, tempfile.TemporaryDirectory() as scratch:
            path, results = f"{scratch}/logits.npy", []
            for chunk in chunks:
                peer.ask([chunk, path])
                results.append(torch.from_numpy(np.load(path)[CHUNK // 2 : -1]).log_softmax(-1))
            return results

    table = Table(["Server  ", "Weights", "KL     "])
    for server, logprobs in ("tgi-py", of_ours), ("OpenVINO", of_theirs):
        exact = logprobs("16-bit")
        for weights in "int8", "int4":
            pairs = zip(exact, logprobs(weights), strict=True)
            divergence = mean((p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs)
            table.add([server, weights, f"{divergence:.5f}"])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.openvino", description=__doc__)
    parser.add_argument("peer", type=Path, help="OpenVINO's virtual environment")
    parser.add_argument("--weights", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
    parser.add_argument("--rows", nargs="+", choices=SHORT_ROWS, default=list(SHORT_ROWS))
    parser.add_argument("--kl", action="store_true", help="measure KL divergence, and not speed")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK} tokens, for --kl")
    add_options(parser, seconds=60)
    parser.set_defaults(model="1.7B")
    options = parser.parse_args()
    folder = models_folder(options)
    if not folder.exists() and launch(options, "convert", model_id(options), folder).wait():
        raise SystemExit(f"The conversion failed: remove {folder} before trying again")
    if options.kl:
        divergences(options)
    else:
        asyncio.run(speeds(options))


if __name__ == "__main__":
    main()
