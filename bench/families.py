"""A hybrid model and a mixture of experts in 8 bits: against llama.cpp, and a chat's second turn.

The shapes are real and the weights random. llama.cpp's own script converts them.
"""

import argparse
import asyncio
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM

from bench import serving
from bench.peer import ours
from bench.rounds import add_round_options, rounds, verdict
from bench.workloads import SHORT_ROWS
from tgi_py.cli.bench.client import Client
from tgi_py.cli.bench.prompts import prompt
from tgi_py.cli.bench.report import Table

SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "rope_parameters": {
            "rope_theta": 1e7,
            "rope_type": "default",
            "mrope_section": [11, 11, 10],
        },
    },
    "granite-1B-A400M": {
        "model_type": "granitemoe",
        "vocab_size": 49152,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 8192,
        "attention_multiplier": 0.015625,
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_scaling": 6.0,
    },
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # which has Qwen's marks for a chat's turns
PLAIN_TOKENS = slice(1000, 20000)  # of that tokenizer
GOALS = {"one": 1.5, "prompt": 1.5, "crowd": 1.5}
SECOND_TURN_GOAL = 30  # times sooner than the first turn


def write_model(folder: Path, shape: dict[str, Any], layers: int) -> None:
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **shape, num_hidden_layers=layers, tie_word_embeddings=True, eos_token_id=2
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # So that it writes only tokens that have text, which each server streams as they come.
    model.get_input_embeddings().weight.data[PLAIN_TOKENS] *= 4
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)


def convert(options: argparse.Namespace) -> None:
    script = options.peer / "src" / "convert_hf_to_gguf.py"
    target = options.gguf / f"{options.model.name}-Q8_0.gguf"
    if target.exists():
        return
    command = [sys.executable, script, options.model, "--outtype", "q8_0", "--outfile", target]
    if options.shape.startswith("qwen"):
        command.append("--no-mtp")  # transformers saves no MTP layer
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{script} failed:\n{done.stderr[-2000:]}")


WORKLOADS = (*serving.WORKLOADS[:2], serving.single_row("crowd", *SHORT_ROWS["crowd"]))


async def two_turns(client: Client, shrink: int) -> tuple[float, float]:
    """The seconds to the first token of a long chat's first turn, and of its second."""
    messages = [{"role": "user", "content": prompt(4096 // shrink)}]
    first = await client.stream({"messages": messages, "max_tokens": 16})
    # Stands for the answer after the model's reasoning, which the template leaves out of history.
    messages += [{"role": "assistant", "content": prompt(16)}]
    messages += [{"role": "user", "content": prompt(16)}]
    second = await client.stream({"messages": messages, "max_tokens": 2})
    return first.first_token_seconds, second.first_token_seconds


async def run(options: argparse.Namespace) -> None:
    async with ours(options, "int8") as client:
        if options.peer:
            print(f"{options.model.name}, tokens/s\n")
            table = Table(serving.COLUMNS)
            for work in WORKLOADS:
                await serving.compare(options, "int8", work, client, table, GOALS)
        if options.template:
            print(f"\n{options.model.name}, seconds to the first token\n")
            table = Table(["First turn", "Second turn", "Rounds", "Ratio  ", "Goal", "Met"])
            pairs = [await two_turns(client, options.shrink) for _ in rounds(options)]
            first, second = map(median, zip(*pairs, strict=True))
            figures = [f"{first:.2f}", f"{second:.3f}", len(pairs)]
            table.add([*figures, *verdict(first / second, SECOND_TURN_GOAL)])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.families", description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models for later runs")
    parser.add_argument("--peer", type=Path, help="llama.cpp's build folder, with bin/ and src/")
    parser.add_argument("--template", type=Path, help="the model's chat_template.jinja")
    parser.add_argument("--rows", nargs="+", choices=GOALS, default=GOALS)
    parser.add_argument("--shrink", type=int, default=1, help="divides lengths, for a trial run")
    parser.add_argument("--layers", type=int, default=24, help="fewer, for a trial run")
    add_round_options(parser, seconds=60)
    options = parser.parse_args()
    if not (options.peer or options.template):
        parser.error("pass --peer for the rows against llama.cpp, or --template for the chat")
    with tempfile.TemporaryDirectory(prefix="tgi-py-bench-") as scratch:
        options.gguf = options.keep or Path(scratch)
        options.model = options.gguf / f"random-{options.shape}-{options.layers}-layers"
        if not options.model.exists():
            write_model(options.model, SHAPES[options.shape], options.layers)
        if options.template:
            shutil.copyfile(options.template, options.model / "chat_template.jinja")
        if options.peer:
            convert(options)
        asyncio.run(run(options))


if __name__ == "__main__":
    main()
