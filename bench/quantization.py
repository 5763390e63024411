"""Each scheme's memory, speed and KL divergence from the 16-bit model, beside llama.cpp's."""

import argparse
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from bench.peer import GGUF_TYPES, add_peer_options
from bench.rounds import SIZES, model_id, model_name
from tests.support.runner import Driver
from tgi_py.cli.bench.report import Table
from tgi_py.kernels.batch import Batch
from tgi_py.protocol.request import LogprobOptions
from tgi_py.specs.quantization import AT_LOAD
from tgi_py.system.memory import usable_cores

# English technical prose, from the language reference that ships with Python.
TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "types")).split())
CHUNK = 256  # tokens; as in llama-perplexity, only the second half of each is scored
DECODE_TOKENS = 32


class Figures(NamedTuple):
    """What is measured of one quantization scheme."""

    size: int  # bytes of weights
    prefill: float  # tokens/s
    decode: float  # tokens/s
    divergence: float  # mean KL from the 16-bit model


class LlamaCpp:
    """llama.cpp's own tools, run on the same tokens as our side."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self._options, self._logits, text = options, folder / "logits", folder / "text"
        text.write_text(TEXT)
        self._perplexity("16-bit", "-f", text, "--chunks", options.chunks)
        # After its magic and three counts, the file holds the tokens: both sides get the same.
        tokens = np.fromfile(self._logits, np.int32, options.chunks * CHUNK, offset=20)
        self.chunks = tokens.reshape(-1, CHUNK).tolist()

    def measure(self, weights: str) -> Figures:
        scored = self._perplexity(weights, "--kl-divergence")
        timed = self._run(
            "llama-bench", weights, "-p", CHUNK, "-n", DECODE_TOKENS, "-r", 2, "-o", "json"
        )
        prefill, decode = json.loads(timed)
        divergence = float(re.findall(r"Mean +KLD: +([\d.]+)", scored)[0])
        # The size is of its tensors, like ours: the GGUF file also holds the tokenizer.
        return Figures(prefill["model_size"], prefill["avg_ts"], decode["avg_ts"], divergence)

    def _model(self, weights: str) -> Path:
        folder = self._options.gguf or self._options.peer.parent / "gguf"
        return folder / f"{model_name(self._options)}-{GGUF_TYPES[weights]}.gguf"

    def _perplexity(self, weights: str, *flags: object) -> str:
        common = ("-c", CHUNK, "--kl-divergence-base", self._logits)
        return self._run("llama-perplexity", weights, *common, *flags)

    def _run(self, program: str, weights: str, *flags: object) -> str:
        path, model = self._options.peer / "bin" / program, self._model(weights)
        command = map(str, [path, "-m", model, "-t", usable_cores(), *flags])
        for needed in (path, model):
            if not needed.exists():
                raise SystemExit(f"{needed} is missing: docs/performance.md says how to make it")
        process = subprocess.run(list(command), capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise SystemExit(f"{program} failed:\n{process.stderr[-2000:]}")
        return process.stdout


def distributions(driver: Driver, chunk: list[int]) -> torch.Tensor:
    """The logprobs of all tokens at the scored positions, as the kernels give them."""
    compute, rows = driver.model.logits, []

    def logits(output_indices: torch.Tensor, batch: Batch, out: torch.Tensor) -> None:
        compute(output_indices, batch, out)
        rows.append(out.clone())

    with patch.object(driver.model, "logits", logits):
        driver.generate([chunk], 0, logprob_options=LogprobOptions(prompt_logprobs=True))
    return torch.cat(rows)[-(CHUNK // 2 - 1) :].log_softmax(-1)


def time_generation(driver: Driver, prompt: list[int], new_tokens: int) -> float:
    started = time.perf_counter()
    driver.generate([prompt], new_tokens, repeats=driver.capabilities.max_extra_steps)
    return time.perf_counter() - started


def measure(driver: Driver, chunks: list[list[int]], exact: list[torch.Tensor]) -> Figures:
    divergences = [
        (truth.exp() * (truth - distributions(driver, chunk))).sum(-1).mean()
        for chunk, truth in zip(chunks, exact, strict=True)
    ]
    prefill = CHUNK / time_generation(driver, chunks[0], 1)
    decode = DECODE_TOKENS / min(
        time_generation(driver, chunks[0][:1], DECODE_TOKENS) for _ in range(2)
    )
    return Figures(driver.model.weight_bytes, prefill, decode, float(np.mean(divergences)))


def cells(name: str, figures: Figures) -> list[str]:
    size, prefill, decode, divergence = figures
    return [name, f"{size / 1e6:.1f}", f"{prefill:.0f}", f"{decode:.0f}", f"{divergence:.5f}"]


def run(options: argparse.Namespace, peer: LlamaCpp) -> None:
    print(f"{model_name(options)}; speeds in tokens/s; goals: size ≤ 1×, KL ≤ 1.1×\n")
    table = Table(["Weights" + " " * 9, "MB", "Prefill", "Decode", "KL", "Size", "KL ratio", "Met"])
    exact: list[torch.Tensor] = []
    for scheme in [None, *options.schemes]:
        driver = Driver(
            model_id(options), device="cpu", quantize=scheme, max_total_tokens=2 * CHUNK
        )
        torch.set_num_threads(1)  # as a shard does once it has loaded
        exact = exact or [distributions(driver, chunk) for chunk in peer.chunks]
        ours, ratios = measure(driver, peer.chunks, exact), [""] * 3
        if scheme in GGUF_TYPES:
            theirs = peer.measure(scheme)
            table.add([*cells(f"llama.cpp {GGUF_TYPES[scheme]}", theirs), *ratios])
            size, divergence = ours.size / theirs.size, ours.divergence / theirs.divergence
            met = "yes" if size <= 1 and divergence <= 1.1 else "no"
            ratios = [f"{size:.2f}×", f"{divergence:.2f}×", met]
        table.add([*cells(scheme or "16-bit", ours), *ratios])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.quantization", description=__doc__)
    add_peer_options(parser)
    parser.add_argument("--model", choices=SIZES, default="135M", help="of SmolLM2")
    parser.add_argument("--chunks", type=int, default=8, help=f"of {CHUNK} tokens")
    parser.add_argument("--schemes", nargs="+", choices=AT_LOAD, default=list(AT_LOAD))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(arguments, LlamaCpp(arguments, Path(scratch)))
