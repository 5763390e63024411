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
    """Random token ids, always the same for one length."""
    return random.Random(length).choices(range(4, VOCAB_SIZE), k=length)


def start(folder, **flags):
    return Driver(folder, **FLAGS | {"kernels": "reference"} | flags)


def generate_scored(driver, prompts, new_tokens=4):
    """Prefills in chunks that straddle windows and blocks, then decodes."""
    options = LogprobOptions(top_n=5, prompt_logprobs=True)
    return driver.generate(prompts, new_tokens, chunk=13, logprob_options=options)


def serve(folder, prompts, new_tokens=4, **flags):
    return generate_scored(start(folder, **flags), prompts, new_tokens)


def distance(oracle, prompts, outs, prompt_logprobs=True):
    """The worst error among prompt tokens, new tokens and the likeliest alternatives to each."""
    errors = []
    for ids, out in zip(prompts, outs, strict=True):
        assert out.error is None and out.tokens
        first, ids = 1 if prompt_logprobs else len(ids), ids + out.tokens
        expected = oracle_logprobs(oracle, ids)[first - 1 : -1].tolist()
        chosen, tops = out.prompt_logprobs + out.logprobs, out.prompt_top + out.top
        for row, token, logprob, top in zip(expected, ids[first:], chosen, tops, strict=True):
            errors += [abs(row[token] - value) for token, value in [(token, logprob), *top]]
    assert all(error >= 0 for error in errors), "a logprob is NaN"
    return max(errors)


def error_of(folder, oracle, lengths=(37, 3), new_tokens=4, **flags):
    """The `distance` of a freshly loaded model, on prompts of these lengths."""
    prompts = [prompt(length) for length in lengths]
    return distance(oracle, prompts, serve(folder, prompts, new_tokens, **flags))


def error_after_prefix_hit_and_preemption(driver, oracle):
    """The `distance` of two requests that share their first block and outgrow the KV pool.

    Each prompt ends just short of its second block's end. The pool holds the shared block, one
    more for each, and a single spare: the second request is preempted, and resumes later.
    """
    size = driver.capabilities.block_size
    first = prompt(2 * size - 2)
    prompts = [first, first[:size] + prompt(size - 2)]
    preemptions, cached = driver.num_preemptions, driver.num_cached_tokens
    # Without prompt logprobs, since a prompt that is scored takes nothing from the cache.
    outs = driver.generate(prompts, 5, blocks=4, logprob_options=LogprobOptions(top_n=5))
    assert driver.num_preemptions - preemptions == 1
    assert driver.num_cached_tokens - cached >= 2 * size  # on admission, and on resuming
    return distance(oracle, prompts, outs, prompt_logprobs=False)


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
