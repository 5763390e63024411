"""How long a start takes and how much memory it needs, against `import torch` and `aws s3 sync`."""

import argparse
import compileall
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from huggingface_hub import snapshot_download

from bench.rounds import add_options, model_id, rounds
from tests.support.proxy import proxy_to
from tests.support.s3 import S3, s3_server
from tests.support.server import ROOT, Command, Server, wait_for
from tgi_py import specs
from tgi_py.cli.bench.report import Table
from tgi_py.settings import Settings
from tgi_py.store.cache.trees import encode_tree
from tgi_py.store.files import RepoFile

S3_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LINK, CONNECTION = 100e6, 20e6  # bytes a second
SHAPES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
IDLE, TEN_TIMES = (64, 128, 1, 49152), (2048, 8192, 18, 128256)

# A workload, our figure, the baseline, their unit, and the target for their ratio.
Row = tuple[str, float, float, str, float | None]


def timed(*command: object, env: dict[str, str] | None = None) -> float:
    """Runs a command, and returns its seconds."""
    start = time.perf_counter()
    words = list(map(str, command))
    subprocess.run(words, check=True, capture_output=True, env=os.environ | (env or {}))
    return time.perf_counter() - start


def tgi_py(*words: object, env: dict[str, str] | None = None) -> float:
    return timed(sys.executable, "-m", "tgi_py", *words, env=env)


@contextmanager
def started(model: object, *flags: str, env: dict[str, str] | None = None) -> Iterator[Server]:
    """A server that has given its first token."""
    with Server(model, "--device", "cpu", *flags, env=env) as server:
        wait_for(lambda: "Connected" in server.log or server.process.poll() is not None)
        reply = server.post("/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 1}})
        assert reply.status == 200, reply.text
        yield server


def first_token(model: object, *flags: str, env: dict[str, str] | None = None) -> float:
    """Seconds from launching a server to its first token."""
    start = time.perf_counter()
    with started(model, *flags, env=env):
        return time.perf_counter() - start


def interleaved_medians(options: argparse.Namespace, *measures: Callable[[], float]) -> list[float]:
    """Runs the measurements interleaved, and returns the median of each."""
    samples = [[measure() for measure in measures] for _ in rounds(options)]
    return [median(column) for column in zip(*samples, strict=True)]


def download_snapshot(model: str) -> Path:
    return Path(snapshot_download(model, allow_patterns=["config.json", "tokenizer*", "model.*"]))


def launches(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    model = model_id(options)
    first_token(model)
    torch, warm, doctor, help_seconds = interleaved_medians(
        options,
        lambda: timed(sys.executable, "-c", "import torch"),
        lambda: first_token(model),
        lambda: tgi_py("doctor", "--model-id", model),
        lambda: tgi_py("--help"),
    )
    yield "Launch to first token, against `import torch`", warm, torch, "s", 2
    first = first_token(download_snapshot(model), env={"XDG_CACHE_HOME": str(scratch)})
    yield "The first launch ever, compiling kernels", first, torch, "s", 15
    yield "`doctor`", doctor, torch, "s", 1
    yield "`--help`", help_seconds, torch, "s", 0.25


def upload(s3: S3, snapshot: Path) -> str:
    """In the Hub's layout, whose tree gives the hashes that a download then checks."""
    bucket, files = s3.new_bucket(), []
    for path in snapshot.iterdir():
        s3.client.upload_file(path, bucket, f"snapshots/{snapshot.name}/{path.name}")
        blob = os.path.basename(os.readlink(path))
        files.append(RepoFile(name=path.name, size=path.stat().st_size, key="", blob=blob))
    s3.put(bucket, f"trees/{snapshot.name}.json", encode_tree(files))
    return f"s3://{bucket}"


def from_s3(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    source = download_snapshot(S3_MODEL)
    on_link = (source / "model.safetensors").stat().st_size / LINK
    with s3_server() as s3:
        url, copy = upload(s3, source), scratch / "copy"

        def with_empty_cache(endpoint: str) -> dict[str, str]:
            shutil.rmtree(copy, ignore_errors=True)
            os.sync()
            return s3.env | {"AWS_ENDPOINT_URL": endpoint, "HF_HUB_CACHE": str(copy)}

        def sync(endpoint: str) -> float:
            return timed("aws", "s3", "sync", url, copy, env=with_empty_cache(endpoint))

        def download() -> float:
            return tgi_py("download", "--model-id", url, env=with_empty_cache(s3.url))

        with proxy_to(s3.url, rate=LINK, connection_rate=CONNECTION) as proxy:
            streamed = first_token(url, env=with_empty_cache(proxy.url))
            yield "S3 to first token, against the bytes on the link", streamed, on_link, "s", 1.25
            if not shutil.which("aws"):
                print(
                    "The `aws` command is not installed, so its rows are left out", file=sys.stderr
                )
                return
            yield (
                "`aws s3 sync`, then a start",
                sync(proxy.url) + first_token(copy),
                on_link,
                "s",
                None,
            )

        ours, theirs = interleaved_medians(options, download, lambda: sync(s3.url))
        yield "`download` on loopback, hashed, against `aws s3 sync`", ours, theirs, "s", 1


def write_llama(folder: Path, like: Path, sizes: tuple[int, int, int, int]) -> Path:
    """A bf16 model with `like`'s tokenizer, whose weights repeat a block of noise."""
    hidden, inner, layers, vocabulary = sizes
    shapes = {"embed_tokens": [vocabulary, hidden], "norm": [hidden]}
    layer = {f"self_attn.{part}_proj": [hidden, hidden] for part in "qkvo"}
    layer |= {"mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden]}
    layer |= {"mlp.down_proj": [hidden, inner]}
    layer |= {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    shapes |= {f"layers.{n}.{name}": layer[name] for n in range(layers) for name in layer}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end := end + 2 * math.prod(shape)]
        header[f"model.{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
    noise = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype(np.float32)
    block, text = noise.view(np.uint16)[1::2].tobytes(), json.dumps(header).encode()
    folder.mkdir()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(block[: end - at] for at in range(0, end, len(block)))
    config = json.loads((like / "config.json").read_text()) | dict(zip(SHAPES, sizes, strict=True))
    config |= {"num_attention_heads": hidden // 64, "num_key_value_heads": hidden // 64}
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(like / "tokenizer.json", folder)
    return folder


def memory(server: Command, field: str) -> float:
    """In MB, of the front and its shards together."""
    processes = [psutil.Process(server.process.pid), *server.shards()]
    lines = (
        line for p in processes for line in Path(f"/proc/{p.pid}/status").read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def peaks(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    real = download_snapshot(model_id(options))
    with started(write_llama(scratch / "idle", real, IDLE)) as server:
        idle = memory(server, "VmRSS")
    large = write_llama(scratch / "large", real, TEN_TIMES)
    for folder, quantize in ((real, None), (real, "int4"), (large, None), (large, "int8")):
        settings = Settings(quantize=quantize)
        spec = specs.spec_from_config(json.loads((folder / "config.json").read_text()), settings)
        assert spec is not None
        allowed = (
            1.1
            * specs.estimate_memory(spec, specs.choose_dtypes(settings, "bfloat16")).weights[0]
            / 1e6
            + 300
        )
        with started(folder, *(("--quantize", quantize) if quantize else ())) as server:
            peak = memory(server, "VmHWM") - idle
        size = (folder / "model.safetensors").stat().st_size / 1e9
        title = (
            f"Peak memory, {size:.1f} GB as {quantize or 'bf16'}, against weights + 10% + 300 MB"
        )
        yield title, peak, allowed, "MB", 1


GROUPS = {"launch": launches, "s3": from_s3, "memory": peaks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=GROUPS, help="one group of rows")
    add_options(parser, seconds=12)
    options = parser.parse_args()
    compileall.compile_dir(ROOT / "tgi_py", quiet=1)  # as an install does
    table = Table(("Workload".ljust(62), "Ours    ", "Against ", "Ratio", "At most", "Met"))
    for group in [GROUPS[options.only]] if options.only else GROUPS.values():
        with tempfile.TemporaryDirectory() as scratch:
            for title, ours, other, unit, goal in group(options, Path(scratch)):
                figures = [f"{x:,.{2 if unit == 's' else 0}f} {unit}" for x in (ours, other)]
                met = (f"{goal:g}×", "yes" if ours / other <= goal else "no") if goal else ("", "")
                table.add((title, *figures, f"{ours / other:.2f}×", *met))


if __name__ == "__main__":
    main()
