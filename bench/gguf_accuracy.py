"""What multiplying a GGUF file as integers costs in accuracy, for us and for llama.cpp.

The truth is transformers in fp32, on the values that the `gguf` package reads from the same file.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from bench.quantization import CHUNK, TEXT, distributions
from tests.support.gguf_files import llama_on
from tests.support.runner import Driver
from tgi_py.cli.bench.report import Table
from tgi_py.system.memory import usable_cores

SCORED = CHUNK // 2 - 1  # positions at the end of each chunk
# llama-perplexity clamps logprobs at 16 below the best, so both sides are scored well above that.
LOGPROB_RANGE = 14


def llama_cpp(peer: Path, file: Path, count: int) -> tuple[list[list[int]], torch.Tensor]:
    """The chunks of tokens that llama-perplexity scored, and its logprobs of the vocabulary."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(TEXT)
        command = [peer / "bin/llama-perplexity", "-m", file, "-f", text, "-t", usable_cores()]
        command += ["-c", CHUNK, "-b", CHUNK, "--chunks", count, "--kl-divergence-base", saved]
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            raise SystemExit(f"llama-perplexity failed:\n{done.stderr[-2000:]}")
        data = saved.read_bytes()
    # The file has a magic word, three counts and the tokens. Then each position has a scale, an
    # offset and 16-bit codes.
    vocabulary, count = np.frombuffer(data, np.int32, 2, offset=12).tolist()
    tokens = np.frombuffer(data, np.int32, count * CHUNK, offset=20)
    fields = [("scale", "f4", 1), ("offset", "f4", 1), ("codes", "u2", vocabulary + vocabulary % 2)]
    rows = np.frombuffer(data, np.dtype(fields), offset=20 + tokens.nbytes)
    logprobs = rows["codes"][:, :vocabulary] * rows["scale"] + rows["offset"]
    return tokens.reshape(count, CHUNK).tolist(), torch.from_numpy(logprobs)


@torch.inference_mode()
def true_logprobs(file: Path, chunks: list[list[int]]) -> torch.Tensor:
    model = llama_on(file, AutoConfig.from_pretrained(file.parent, gguf_file=file.name))
    logits = model(torch.tensor(chunks)[:, :-1], logits_to_keep=SCORED).logits
    return logits.flatten(0, 1).log_softmax(-1)


def divergence(truth: torch.Tensor, logprobs: torch.Tensor) -> float:
    """The mean KL divergence, among the tokens within LOGPROB_RANGE of the likeliest."""
    rare = truth < truth.amax(-1, keepdim=True) - LOGPROB_RANGE
    p, q = (x.double().masked_fill(rare, -1e4).log_softmax(-1) for x in (truth, logprobs))
    return float((p.exp() * (p - q)).sum(-1).mean())


def measure(peer: Path, file: Path, count: int) -> list[str]:
    chunks, their_logprobs = llama_cpp(peer, file, count)
    torch.set_num_threads(usable_cores())
    truth = true_logprobs(file, chunks)
    driver = Driver(file, device="cpu", max_total_tokens=2 * CHUNK)
    ours = divergence(truth, torch.cat([distributions(driver, chunk) for chunk in chunks]))
    theirs, size = (
        divergence(truth, their_logprobs),
        driver.model.weight_bytes / file.stat().st_size,
    )
    met = "yes" if ours <= 1.1 * theirs and size <= 1.15 else "no"
    return [file.name, f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.2f}×", f"{size:.2f}×", met]


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.gguf_accuracy", description=__doc__)
    parser.add_argument("peer", type=Path, help="llama.cpp's build folder")
    parser.add_argument("files", type=Path, nargs="+", help="GGUF files of the Llama architecture")
    parser.add_argument("--chunks", type=int, default=4, help=f"of {CHUNK} tokens")
    options = parser.parse_args()
    print("Goals: KL ≤ 1.1× llama.cpp's; weights in memory ≤ 1.15× the file\n")
    table = Table(["File" + " " * 30, "Our KL", "llama.cpp", "Ratio", "Memory", "Met"])
    for each in options.files:
        table.add(measure(options.peer, each, options.chunks))
