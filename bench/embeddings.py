"""all-MiniLM-L6-v2 over HTTP, against sentence-transformers and ONNX Runtime in this process.

The sides take turns on each share of the texts. The peers compute in fp32. They get a share at once
and sort it by length, which spares them nearly all padding. The server gets it unsorted, in
requests that follow one another.
"""

import argparse
import base64
import os
import random
import time
from collections.abc import Callable
from statistics import median

import numpy as np
from huggingface_hub import hf_hub_download, snapshot_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from bench.rounds import verdict
from tests.support.server import Server, serve
from tgi_py.cli.bench.report import Table
from tgi_py.system.memory import usable_cores

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MIN_TOKENS, MAX_TOKENS, TEXTS_PER_REQUEST, GOAL = 8, 256, 32, 1.3
COLUMNS = ["Against               ", "Ours, texts/s", "Theirs", "Least cosine", "Rounds"]
COLUMNS += ["Ratio  ", "Goal", "Met"]

Embed = Callable[[list[str]], NDArray[np.float32]]


def make_texts(tokenizer: Tokenizer, count: int) -> list[str]:
    """Words of one token each. The lengths, special tokens included, are evenly spread."""
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha())
    generator = random.Random(0)
    lengths = np.linspace(MIN_TOKENS, MAX_TOKENS, count).round().astype(int).tolist()
    return [" ".join(generator.choices(words, k=length - 2)) for length in lengths]


def over_http(server: Server) -> Embed:
    def embed(texts: list[str]) -> NDArray[np.float32]:
        data = []
        for start in range(0, len(texts), TEXTS_PER_REQUEST):
            # The openai SDK asks for base64 too.
            body = {"input": texts[start : start + TEXTS_PER_REQUEST], "encoding_format": "base64"}
            data += server.post("/v1/embeddings", body).json["data"]
        return np.stack([np.frombuffer(base64.b64decode(e["embedding"]), "<f4") for e in data])

    return embed


def sentence_transformers(folder: str, batch_size: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(usable_cores())
    model = SentenceTransformer(folder, device="cpu")
    return lambda texts: model.encode(texts, batch_size=batch_size)


def onnx_runtime(tokenizer: Tokenizer, batch_size: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def embed(texts: list[str]) -> NDArray[np.float32]:
        ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, sums = np.argsort([-len(each) for each in ids]), []
        for start in range(0, len(ids), batch_size):
            batch = [ids[index] for index in order[start : start + batch_size]]
            padded = np.array([each + [0] * (len(batch[0]) - len(each)) for each in batch])
            mask = (padded != 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            sums.append(mask[:, None].astype(np.float32) @ session.run(None, inputs)[0])
        vectors = np.concatenate(sums)[np.argsort(order), 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def compare(texts: list[str], num_rounds: int, sides: dict[str, Embed]) -> None:
    for embed in sides.values():
        embed(texts[:TEXTS_PER_REQUEST])
    rates: dict[str, list[float]] = {name: [] for name in sides}
    vectors: dict[str, list[NDArray[np.float32]]] = {name: [] for name in sides}
    by_length = sorted(texts, key=lambda text: text.count(" "))
    for index in range(num_rounds):
        share = by_length[index::num_rounds]  # so that every round is as much work
        random.Random(index).shuffle(share)
        for name, embed in sides.items():
            started_at = time.perf_counter()
            vectors[name].append(embed(share))
            rates[name].append(len(share) / (time.perf_counter() - started_at))
    table, ours = Table(COLUMNS), median(rates.pop("ours"))
    for name, theirs in rates.items():
        cosine = (np.vstack(vectors["ours"], dtype=float) * np.vstack(vectors[name])).sum(1).min()
        figures = [f"{ours:.1f}", f"{median(theirs):.1f}", f"{cosine:.6f}", len(theirs)]
        table.add([name, *figures, *verdict(ours / median(theirs), GOAL)])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.embeddings", description=__doc__)
    parser.add_argument("--texts", type=int, default=2000, help="fewer, for a trial run")
    parser.add_argument("--peer-batch", type=int, default=8, help="texts in a peer's batch")
    parser.add_argument("--rounds", type=int, default=5, help="that share out the texts")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.no_truncation()
    with serve(folder, "--device", "cpu", "--threads", usable_cores()) as server:
        sides = {
            "ours": over_http(server),
            "sentence-transformers": sentence_transformers(folder, options.peer_batch),
            "ONNX Runtime": onnx_runtime(tokenizer, options.peer_batch),
        }
        compare(make_texts(tokenizer, options.texts), options.rounds, sides)


if __name__ == "__main__":
    main()
