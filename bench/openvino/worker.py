"""OpenVINO's side. Its own environment's Python runs this file, so it imports nothing of ours.

`convert MODEL FOLDER` writes the three models. `generate FOLDER` and `logits FOLDER` answer each
line of JSON on stdin with one on stdout.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from shutil import copytree, ignore_patterns
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai

MODEL_FILE = "openvino_model.xml"


def convert(model: str, folder: str) -> None:
    import nncf

    original = Path(folder, "16-bit")
    export = [Path(sys.executable).with_name("optimum-cli"), "export", "openvino", "--model", model]
    options = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
    subprocess.run([*export, *options, original], check=True)
    modes = nncf.CompressWeightsMode
    schemes = {
        "int8": {"mode": modes.INT8_ASYM},
        "int4": {"mode": modes.INT4_SYM, "group_size": 128},
    }
    for name, scheme in schemes.items():
        target = copytree(original, Path(folder, name), ignore=ignore_patterns("openvino_model.*"))
        graph = openvino.Core().read_model(original / MODEL_FILE)
        openvino.save_model(nncf.compress_weights(graph, **scheme), target / MODEL_FILE)


def generate(folder: str) -> None:
    """A line is requests that start at once. The answer is each one's `RequestTiming`."""
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching = 1, False  # in GB
    pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU")
    tokenizer = pipeline.get_tokenizer()
    for line in sys.stdin:
        handles, timings = [], []
        for number, body in enumerate(json.loads(line)):
            config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], ignore_eos=True)
            sent, ids = time.perf_counter(), tokenizer.encode(body["prompt"]).input_ids
            handles.append(pipeline.add_request(number, ids, config))
            timings.append({"sent": sent, "arrivals": [], "prompt_tokens": ids.size, "tokens": 0})
        while pipeline.has_non_finished_requests():
            pipeline.step()
            for handle, timing in zip(handles, timings, strict=True):
                while handle.can_read():
                    if count := sum(len(out.generated_ids) for out in handle.read().values()):
                        timing["arrivals"].append(time.perf_counter())
                        timing["tokens"] += count
        _reply(timings)


def logits(folder: str) -> None:
    """A line is token ids and a path, where their logits are saved."""
    request = openvino.compile_model(Path(folder, MODEL_FILE), "CPU").create_infer_request()
    for line in sys.stdin:
        tokens, path = json.loads(line)
        ids = np.array([tokens])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        inputs |= {"position_ids": np.arange(ids.size)[None], "beam_idx": np.zeros(1, np.int32)}
        request.reset_state()
        np.save(path, request.infer(inputs)["logits"][0])
        _reply(None)


def _reply(answer: Any) -> None:
    print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    {"convert": convert, "generate": generate, "logits": logits}[sys.argv[1]](*sys.argv[2:])
