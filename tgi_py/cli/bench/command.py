"""The flags of `tgi-py bench`, and the run that they describe."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tgi_py.cli.parser import Parser
from tgi_py.errors import Fault
from tgi_py.settings.values import ADDRESS, COUNT, integer, list_of, text

REPORT_VERSION = 1


def add_flags(parser: Parser) -> None:
    parser.add_argument("URL", help="The server, such as http://127.0.0.1:3000")
    parser.add_value("--model", text("NAME"), None, "The model or adapter [the server's first]")
    parser.add_value("--api-key", text("KEY"), None, "The Bearer token [$API_KEY]")
    parser.add_value("--concurrency", list_of(integer(1, 10_000)), (1, 4, 16), "Requests in flight")
    parser.add_value("--input-tokens", integer(1, 10_000_000), 128, "The length of each prompt")
    parser.add_value("--output-tokens", COUNT, 128, "The length of each output")
    parser.add_value("--rounds", COUNT, 2, "Requests that each stream sends, one after another")
    parser.add_value("--json", text("FILE"), None, "Also write the figures to this file")
    parser.add_value("--plot", text("FILE"), None, "Also draw them, in a .png, .svg or .pdf")


def check(args: Mapping[str, Any]) -> None:
    """Validates the arguments up front, so that a bad one does not waste minutes of measuring."""
    ADDRESS.read("URL", args["URL"])
    if not args["concurrency"]:
        raise Fault("bad-flag", "--concurrency is empty", "give levels such as 1,4,16")
    for path in (Path(args[name]) for name in ("json", "plot") if args[name]):
        if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise Fault("bad-flag", f"{path} cannot be written", "name a file in a writable folder")
    if args["plot"] and not args["plot"].endswith((".png", ".svg", ".pdf")):
        raise Fault(
            "bad-flag", f"--plot cannot be {args['plot']!r}", "end it in .png, .svg or .pdf"
        )
    if args["plot"] and not find_spec("matplotlib"):
        raise Fault("bad-flag", "--plot needs matplotlib", "run `pip install matplotlib`")


async def run(args: Mapping[str, Any]) -> None:
    """Measures each concurrency level, prints the table, and writes the report and the plot."""
    from tgi_py.cli.bench.client import connect
    from tgi_py.cli.bench.prompts import prompt
    from tgi_py.cli.bench.report import COLUMNS, Level, Table, plot

    inputs, outputs = args["input_tokens"], args["output_tokens"]
    key = args["api_key"] or os.environ.get("API_KEY")
    async with connect(args["URL"], args["model"], key) as client:
        await client.stream({"prompt": prompt(inputs), "max_tokens": 2})  # warm-up
        # Servers such as TGI accept any name, so a misspelt adapter would time the base model.
        with suppress(Fault):
            if client.model not in await client.models():
                print(f"The server does not list {client.model}, so another model may answer.")
        title = f"{client.model}: {inputs} tokens in, {outputs} out"
        print(title, end="\n\n")
        table, levels = Table(COLUMNS), []
        for streams in args["concurrency"]:
            count = streams * args["rounds"]
            bodies = [{"prompt": prompt(inputs), "max_tokens": outputs} for _ in range(count)]
            levels.append(Level.of(streams, await client.crowd(bodies, streams)))
            table.add(levels[-1].cells())

    if (shortest := min(level.mean_output_tokens for level in levels)) < outputs:
        print(f"\nAnswers averaged only {shortest:.0f} tokens: the server may not know ignore_eos.")
    if args["json"]:
        report = {"version": REPORT_VERSION, "url": client.url, "model": client.model}
        report["levels"] = [asdict(level) for level in levels]
        Path(args["json"]).write_text(json.dumps(report, indent=2) + "\n")
    if args["plot"]:
        plot({client.url: levels}, title, Path(args["plot"]))
