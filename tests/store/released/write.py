"""Writes a release's caches, mirror and conversion into an archive, for test_released.py.

It runs on that release's code and test support, so start it in a checkout of the release:

    PYTHONPATH=. python PATH/TO/write.py PATH/TO/f432175.tar.xz
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from aiohttp import web
from safetensors.torch import load_file, save_file

from tests.support.hub import fake_hub
from tests.support.s3 import s3_server
from tests.support.tiny import make_tiny


def write_model(folder):
    """Two parts of a download, which compress to almost nothing."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    make_tiny(folder, vocab_size=140_000, tie_word_embeddings=True, **sizes)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    embedding = tensors["model.embed_tokens.weight"]
    embedding.copy_(embedding[torch.arange(len(embedding)) % 7])
    save_file(tensors, folder / "model.safetensors")
    return tensors


def main(out):
    tensors = write_model(out / "model")
    with fake_hub() as hub, s3_server() as s3, tempfile.TemporaryDirectory() as scratch:

        def run(*words, cache, status=0):
            env = os.environ | s3.env | {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache)}
            command = [sys.executable, "-m", "tgi_py", *map(str, words)]
            assert subprocess.run(command, env=env).returncode == status

        hub.add("org/name", out / "model")
        for bucket in ("mirror", "models"):
            s3.client.create_bucket(Bucket=bucket)
        s3.upload(out / "model", "models", "name")
        run("download", "--model-id", "org/name", "--s3-mirror", "s3://mirror", cache=out / "cache")
        run("download", "--model-id", "s3://models/name", cache=out / "cache")
        for key in s3.keys("mirror"):
            (out / "mirror" / key).parent.mkdir(parents=True, exist_ok=True)
            s3.client.download_file("mirror", key, str(out / "mirror" / key))

        def first_part_only(request, *rest, content=hub._content):
            return web.Response(status=503) if request.http_range.start else content(request, *rest)

        hub._content = first_part_only
        run("download", "--model-id", "org/name", cache=out / "interrupted", status=1)

        source = shutil.copytree(out / "model", Path(scratch, "bin"))
        (source / "model.safetensors").unlink()
        torch.save(tensors, source / "pytorch_model.bin")
        run("convert", source, out / "conversion", "--max-shard-bytes", 5000, cache=scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
        with tarfile.open(sys.argv[1], "w:xz") as archive:
            for path in sorted(Path(folder).iterdir()):
                archive.add(path, path.name)
