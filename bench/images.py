"""SmolVLM-256M and one photo: the first token against llama.cpp's, and a second question's.

It also times a running stream's longest pause while an image arrives, and while as many tokens of
text do. llama.cpp's own script converts the model and its tower, both to F16.
"""

import argparse
import asyncio
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download

from bench.peer import add_peer_options, ours, theirs
from bench.rounds import add_round_options, rounds, verdict
from bench.workloads import completion
from tests.support.images import file_of, image_part, picture, text_part
from tgi_py.cli.bench.client import Body, Client, RequestTiming
from tgi_py.cli.bench.report import Table

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PHOTO = 2016, 1512  # it becomes 12 tiles and a thumbnail
STRIP = 2048, 400  # 4 tiles and a thumbnail
PEER_GOAL, SECOND_QUESTION_GOAL = 1.5, 10
COLUMNS = ["To the first token", "Seconds", "Against", "Rounds", "Ratio  ", "Goal", "Met"]


def convert(options: argparse.Namespace) -> Path:
    """Writes the text model's file and the tower's, unless they are there. Gives the latter."""
    script, name = options.peer / "src" / "convert_hf_to_gguf.py", options.model.name
    for prefix, flags in (("", []), ("mmproj-", ["--mmproj"])):
        if not (target := options.gguf / f"{prefix}{name}-F16.gguf").exists():
            command = [sys.executable, script, options.model, "--outtype", "f16", *flags]
            done = subprocess.run([*command, "--outfile", target], capture_output=True, text=True)
            if done.returncode:
                raise SystemExit(f"{script} failed:\n{done.stderr[-2000:]}")
    return Path(target)


def question(photo: bytes) -> list[Body]:
    return [{"role": "user", "content": [image_part(photo), text_part("What is in this photo?")]}]


async def two_questions(client: Client, photo: bytes) -> tuple[RequestTiming, RequestTiming]:
    messages = question(photo)
    first = await client.stream({"messages": messages, "max_tokens": 8})
    messages += [{"role": "assistant", "content": [text_part(first.text)]}]
    messages += [{"role": "user", "content": [text_part("Which colour does it have most of?")]}]
    return first, await client.stream({"messages": messages, "max_tokens": 2})


async def longest_pause(client: Client, body: Body, num_tokens: int) -> tuple[float, int]:
    """Of a stream of `num_tokens` while `body` waits for its first token; and that one's length."""
    running = asyncio.create_task(client.stream(completion(32, num_tokens, 1)))
    await asyncio.sleep(0.3)
    arriving = await client.stream({**body, "max_tokens": 1})
    stream = await running
    if stream.arrivals[-1] < arriving.arrivals[0]:
        print("The stream ended before the prompt did, so its longest pause may be missed.")
    return max(stream.pauses), arriving.prompt_tokens or 0


async def report_pauses(client: Client) -> None:
    chat = {"messages": question(file_of(picture(*STRIP), "JPEG"))}
    by_image, num_tokens = await longest_pause(client, chat, 600)
    by_text, _ = await longest_pause(client, completion(num_tokens, 1, 1), 100)
    print(
        f"A stream pauses for at most {1000 * by_image:.0f} ms while an image of {num_tokens} "
        f"tokens arrives, and {1000 * by_text:.0f} ms for as much text."
    )


async def run(options: argparse.Namespace) -> None:
    tower = convert(options)
    async with (
        ours(options, "16-bit") as client,
        theirs(options, "16-bit", options.flash, 1, 2048, "--mmproj", tower) as peer,
    ):
        await report_pauses(client)
        timings = []
        for index in rounds(options):
            photo = file_of(picture(*PHOTO, seed=index), "JPEG", quality=90)
            pair = await two_questions(client, photo)
            body = {"messages": question(photo), "max_tokens": 8}
            timings.append((*pair, await peer.stream(body)))
    first, second, other = (
        median(each.first_token_seconds for each in column) for column in zip(*timings, strict=True)
    )
    tokens = [each.prompt_tokens for each in timings[0]]
    print(f"The prompt has {tokens[0]} tokens here, and {tokens[2]} in llama.cpp.\n")
    table = Table(COLUMNS)
    for name, seconds, against, goal in (
        ("One photo; llama.cpp", first, other, PEER_GOAL),
        ("A second question; the first", second, first, SECOND_QUESTION_GOAL),
    ):
        figures = [f"{seconds:.2f}", f"{against:.2f}", len(timings)]
        table.add([name, *figures, *verdict(against / seconds, goal)])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.images", description=__doc__)
    add_peer_options(parser)
    parser.add_argument("--flash", choices=["on", "off"], default="on", help="llama.cpp's -fa")
    add_round_options(parser, seconds=180)
    options = parser.parse_args()
    snapshot = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    with tempfile.TemporaryDirectory(prefix="tgi-py-bench-") as scratch:
        options.gguf = options.gguf or Path(scratch)
        options.model = Path(scratch, MODEL.partition("/")[2])
        options.model.symlink_to(snapshot)
        asyncio.run(run(options))


if __name__ == "__main__":
    main()
