"""Measures how far a served model is from transformers."""

import json
import random
import shutil

from safetensors.torch import load_file, save_file

from tests.support.runner import Driver
from tests.support.tiny import VOCAB_SIZE, oracle_logprobs
from tgi_py.protocol.request import LogprobOptions

TOLERANCE = 2e-3  # of a logprob, with everything in fp32
MOVED = 10 * TOLERANCE

FLAGS = {"dtype": "float32", "threads": 1, "max_batch_size": 4, "max_batch_prefill_tokens": 64}


def prompt(length):
    return random.Random(length).choices(range(4, VOCAB_SIZE), k=length)


def serve(folder, prompts, new_tokens=4, **flags):
    """Prefills in chunks that straddle windows and blocks, then decodes."""
    driver = Driver(folder, **FLAGS | {"kernels": "reference"} | flags)
    report = LogprobOptions(top_n=5, prompt_logprobs=True)
    return driver.generate(prompts, new_tokens, chunk=13, logprob_options=report)


def distance(oracle, prompts, outs):
    """The worst error among prompt tokens, new tokens and the likeliest alternatives to each."""
    errors = []
    for ids, out in zip(prompts, outs, strict=True):
        assert out.error is None and out.tokens
        ids = ids + out.tokens
        expected = oracle_logprobs(oracle, ids)[:-1].tolist()
        chosen, tops = out.prompt_logprobs + out.logprobs, out.prompt_top + out.top
        for row, token, logprob, top in zip(expected, ids[1:], chosen, tops, strict=True):
            errors += [abs(row[token] - value) for token, value in [(token, logprob), *top]]
    assert all(error >= 0 for error in errors), "a logprob is NaN"
    return max(errors)


def error_of(folder, oracle, lengths=(37, 3), new_tokens=4, **flags):
    prompts = [prompt(length) for length in lengths]
    return distance(oracle, prompts, serve(folder, prompts, new_tokens, **flags))


def resaved(source, folder, config=None, drop=(), tensors=None):
    """A copy whose config has `config` merged in and `drop` left out, and `tensors(old)`."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    values = json.loads((folder / "config.json").read_text())
    values = {key: value for key, value in values.items() if key not in drop} | (config or {})
    (folder / "config.json").write_text(json.dumps(values))
    if tensors:
        changed = tensors(load_file(source / "model.safetensors"))
        save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder
