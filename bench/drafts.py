"""A model with a draft model, against the same server with no speculation, on chat prompts."""

import argparse
import asyncio
from contextlib import AsyncExitStack
from statistics import median

from tests.support.server import Server, serve
from tgi_py.cli.bench.client import Body, Client, connect, tokens_per_second
from tgi_py.cli.bench.report import Table

CHATS = (
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse keeper.",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "What is the difference between a virus and a bacterium?",
    "Write a polite email that asks my landlord to fix the heating.",
    "A train covers 180 km in 2.5 hours. What is its average speed? Show your steps.",
    "How do I make pancakes?",
    "Explain what a database index is, and when not to use one.",
    "Plan a weekend in Rome for a family with two children.",
    "What caused the First World War?",
    "Write a poem about autumn.",
    "How does compound interest work?",
    "Write a SQL query that finds the five customers with the most orders.",
    "I cannot sleep at night. What can I do?",
    "Compare electric cars with petrol cars.",
    "Summarise the plot of Romeo and Juliet.",
    "How do I undo my last commit in git?",
    "Suggest a name and a slogan for a bakery, and say why they work.",
    "Explain photosynthesis to a ten-year-old.",
)


def chat(question: str, max_tokens: int, options: argparse.Namespace) -> Body:
    """The answer may end by itself: past its end a model repeats itself, which flatters drafts."""
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": max_tokens}
    return body | {"ignore_eos": False, "temperature": options.temperature, "seed": 1}


async def one_stream(sides: list[Client], options: argparse.Namespace) -> list[float]:
    """Each side's decoding rate. They take turns at every prompt, and must give the same text."""
    tokens, seconds = [0, 0], [0.0, 0.0]
    for question in CHATS[: options.prompts]:
        texts = []
        for side, max_tokens in enumerate((options.tokens, options.plain_tokens)):
            reply = await sides[side].stream(chat(question, max_tokens, options))
            tokens[side] += reply.tokens - 1
            seconds[side] += reply.arrivals[-1] - reply.arrivals[0]
            texts.append(reply.text)
        shorter, longer = sorted(texts, key=len)
        assert longer.startswith(shorter), f"drafts changed an answer: {texts}"
    return [count / time for count, time in zip(tokens, seconds, strict=True)]


async def crowd(sides: list[Client], options: argparse.Namespace) -> list[float]:
    bodies = [
        chat(question, options.crowd_tokens, options) for question in CHATS[: options.streams]
    ]
    rounds = [
        [tokens_per_second(await side.crowd(bodies, len(bodies))) for side in sides]
        for _ in range(options.rounds)
    ]
    return [median(rates) for rates in zip(*rounds, strict=True)]


ROWS = {"one": one_stream, "crowd": crowd}


def draft_counts(server: Server) -> list[float]:
    metrics = server.metrics()
    return [metrics.get(f"tgi_speculation_{kind}_tokens", 0) for kind in ("drafted", "accepted")]


async def run(options: argparse.Namespace) -> None:
    print(f"{options.model}, drafted by {options.draft_model}\n")
    table = Table(["Row  ", "With", "Without", "Gain", "Drafts", "Accepted"])
    drafting = "--draft-model", options.draft_model, "--draft-quantize", options.draft_quantize
    async with AsyncExitStack() as stack:
        servers = [
            stack.enter_context(serve(options.model, *flags))
            for flags in (drafting, ("--speculate", 0))
        ]
        sides = [await stack.enter_async_context(connect(server.url)) for server in servers]
        for side in sides:
            await side.stream(chat("Hello!", 4, options))
        for name in options.rows:
            before = draft_counts(servers[0])
            drafted, plain = await ROWS[name](sides, options)
            counts = (b - a for a, b in zip(before, draft_counts(servers[0]), strict=True))
            rates = f"{drafted:.1f}", f"{plain:.1f}", f"{drafted / plain:.2f}×"
            table.add([name, *rates, *(f"{count:.0f}" for count in counts)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m bench.drafts", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--prompts", type=int, default=len(CHATS))
    parser.add_argument("--tokens", type=int, default=64, help="in one stream's answer")
    parser.add_argument(
        "--plain-tokens", type=int, default=12, help="without drafts, where the text does not count"
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--streams", type=int, default=16, help="in the crowd")
    parser.add_argument("--draft-quantize", default="int8")
    parser.add_argument("--crowd-tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=2, help="of the crowd")
    asyncio.run(run(parser.parse_args()))
