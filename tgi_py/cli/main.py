"""The entry points. Commands import their modules lazily, so that help and errors are instant."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tgi_py import __version__
from tgi_py.cli.launch import read_launch, sagemaker_defaults, sagemaker_variables
from tgi_py.cli.parser import Parser, suggest
from tgi_py.errors import Fault, Faults
from tgi_py.front.startup.configure import Configuration
from tgi_py.settings import Settings
from tgi_py.settings.flags import GROUPS, FlagReader
from tgi_py.settings.notices import unread_flags
from tgi_py.settings.values import BYTES, FOLDER
from tgi_py.telemetry import logs, tracing

log = logging.getLogger(__name__)

FAILED, BAD_USAGE, INTERRUPTED = 1, 2, 128 + signal.SIGINT

COMMANDS = {
    "serve": "Serve a model over HTTP and gRPC",
    "batch": "Answer a file of requests in OpenAI's batch format",
    "download": "Fetch a model into the cache, and check it",
    "doctor": "Say whether a model would start, and how to fix it if not",
    "convert": "Write a model's weights as safetensors",
    "shard": "Join a server on another host with this host's devices",
    "bench": "Measure a running server, ours or any other with OpenAI's API",
}

Job = Callable[[], int | None]  # a parsed command, which returns the exit status


def main() -> NoReturn:
    _run(lambda: _dispatch(sys.argv[1:]))


def text_generation_launcher() -> NoReturn:
    _run(lambda: _serve(_parser("serve", "text-generation-launcher"), sys.argv[1:]))


def lorax_launcher() -> NoReturn:
    _run(lambda: _serve(_parser("serve", "lorax-launcher"), sys.argv[1:], "lorax"))


def _run(prepare: Callable[[], Job]) -> NoReturn:
    """Parses the command line with `prepare`, runs the job that it returns, and exits."""
    # Without a handler, SIGTERM skips the clean-up, and a container's first process ignores it.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    gc.set_threshold(20_000)  # imports make many objects and little garbage
    try:
        job = prepare()
    except Fault as fault:
        print(fault, file=sys.stderr)
        sys.exit(BAD_USAGE)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    try:
        sys.exit(job())
    except Fault as fault:
        for each in fault.faults if isinstance(fault, Faults) else [fault]:
            log.critical("%s", each)
        sys.exit(FAILED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        tracing.shutdown()
        gc.freeze()  # skips the full collection at interpreter exit


def _dispatch(args: Sequence[str]) -> Job:
    """Parses `tgi-py COMMAND ...` into a job."""
    listing = "".join(f"\n  {name:10}{summary}" for name, summary in COMMANDS.items())
    parser = Parser(
        "tgi-py",
        "COMMAND [flags]",
        f"A server for large language models.\n\ncommands:{listing}",
        "`tgi-py COMMAND --help` lists a command's flags.",
    )
    _add_version(parser)
    command, *rest = args or ["--help"]
    if command not in COMMANDS:
        parser.parse_known_args([command])  # exits on --help and --version
        remedy = suggest(command, COMMANDS, "tgi-py")
        if command.startswith("-"):
            command, remedy = command.partition("=")[0], "begin with one, as in `tgi-py serve`"
        raise Fault("unknown-command", f"{command} is not a command of tgi-py", remedy)
    prepare = {
        "serve": lambda parser, args: _serve(_with_model(parser), args),
        "batch": _batch,
        "download": _download,
        "doctor": _doctor,
        "convert": _convert,
        "shard": _shard,
        "bench": _bench,
    }
    return prepare[command](_parser(command), rest)


def _parser(command: str, prog: str | None = None) -> Parser:
    operands = {"batch": "IN OUT ", "convert": "SRC DST ", "bench": "URL "}.get(command, "")
    if command in ("serve", "download", "doctor") and not prog:
        operands = "[MODEL] "
    return Parser(prog or f"tgi-py {command}", f"{operands}[flags]", f"{COMMANDS[command]}.")


def _with_model(parser: Parser) -> Parser:
    summary = "As --model-id, and makes `openai` the default --mode"
    parser.add_argument("MODEL", nargs="?", help=summary)
    return parser


def _add_version(parser: Parser) -> None:
    parser.add_argument("-V", "--version", action="version", version=f"tgi-py {__version__}")


def _configure(
    args: Mapping[str, Any], variables: Mapping[str, str] = os.environ, mode: str = "tgi"
) -> Configuration:
    """Reads the configuration, sets up logging, and logs the notices."""
    config = read_launch(args, variables, mode)
    logs.configure(config.settings)
    for notice in config.notices:
        log.warning("%s", notice)
    if config.show_environment:
        from tgi_py.system.environment import log_environment

        log_environment()
    return config


def _configure_command(
    reader: FlagReader, args: Mapping[str, Any], mode: str = "tgi"
) -> Configuration:
    """As `_configure`, and warns of each flag that this command does not use."""
    config = _configure(args, mode=mode)
    # Variables get no notice, since all commands share one environment.
    for notice in unread_flags(reader, [name for name, value in args.items() if value]):
        log.warning("%s", notice)
    return config


def _serve(parser: Parser, args: Sequence[str], mode: str = "tgi") -> Job:
    _add_version(parser)
    parser.add_flags(GROUPS)
    variables = sagemaker_variables(os.environ) if list(args) == ["serve"] else os.environ
    parsed = parser.read(args, ignored=["serve"])
    if parsed.get("MODEL") == "serve":  # the word that SageMaker starts a container with
        del parsed["MODEL"]
        variables = sagemaker_defaults(variables)
    config = _configure(parsed, variables, mode)
    if config.download_only:
        return _download_job(config)
    from tgi_py.cli.serve import serve

    return lambda: serve(config.settings)


def _batch(parser: Parser, args: Sequence[str]) -> Job:
    parser.add_argument("IN", type=Path, help="The requests, as JSONL")
    parser.add_argument("OUT", type=Path, help="The results; if it exists, the run resumes")
    parser.add_flags([group for group in GROUPS if group != "Serving"])
    parsed = parser.read(args)
    settings = _configure_command(FlagReader.OFFLINE, parsed, "openai").settings
    from tgi_py.library.batch.run import run_batch

    return lambda: run_batch(settings, parsed["IN"], parsed["OUT"])


def _download(parser: Parser, args: Sequence[str]) -> Job:
    _with_model(parser).add_flags(["Model", "Telemetry"])
    return _download_job(_configure_command(FlagReader.DOWNLOAD, parser.read(args)))


def _download_job(config: Configuration) -> Job:
    from tgi_py.cli.download import download

    tracing.configure(config.settings)
    return lambda: download(config.settings)


def _doctor(parser: Parser, args: Sequence[str]) -> Job:
    parser.add_argument("--deep", action="store_true", help="Also hash every file")
    parser.add_argument("--json", action="store_true", help="Report in JSON, for scripts")
    _with_model(parser).add_flags(GROUPS)
    parsed = parser.read(args)
    settings = _configure(parsed).settings
    from tgi_py.cli.doctor import doctor

    return lambda: doctor(settings, deep=parsed["deep"], as_json=parsed["json"])


def _convert(parser: Parser, args: Sequence[str]) -> Job:
    parser.add_argument("SRC", help="The model, in any form that --model-id takes")
    parser.add_argument("DST", help="The folder to write")
    parser.add_value("--max-shard-bytes", BYTES, 5 << 30, "The size of a file, and so of memory")
    parser.add_flags(["Model"])
    parsed = parser.read(args)
    if parsed["--model-id"] or parsed["--model"]:
        parser.error("SRC takes the place of --model-id")
    destination = Path(FOLDER.read("DST", parsed["DST"]))
    settings = _configure_command(
        FlagReader.CONVERT, parsed | {"--model-id": [parsed["SRC"]]}
    ).settings
    from tgi_py.cli.convert import convert

    return lambda: convert(settings, destination, parsed["max_shard_bytes"])


def _shard(parser: Parser, args: Sequence[str]) -> Job:
    parser.add_flags(["Shards", "Model", "Telemetry"])
    settings = _configure_command(FlagReader.SHARD, parser.read(args)).settings
    from tgi_py.cli.shard import run

    return lambda: run(settings)


def _bench(parser: Parser, args: Sequence[str]) -> Job:
    from tgi_py.cli.bench import command

    command.add_flags(parser)
    parsed = parser.read(args)
    command.check(parsed)
    import uvloop

    logs.configure(Settings())
    return lambda: uvloop.run(command.run(parsed))
