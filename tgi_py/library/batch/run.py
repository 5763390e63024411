"""Answers the lines of a batch file that its output does not answer yet."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from tgi_py.errors import Fault, RequestError
from tgi_py.front.api.errors import invalid
from tgi_py.front.api.handler import RequestHandler
from tgi_py.front.api.openai.endpoints import Endpoint
from tgi_py.library import jobs
from tgi_py.library.batch.input_file import InputLine, read_input
from tgi_py.library.batch.output_file import OutputFile, open_output
from tgi_py.library.batch.records import encode_error, encode_reply
from tgi_py.library.engine_thread import EngineThread
from tgi_py.library.progress import Advance, request_progress
from tgi_py.settings import Settings

log = logging.getLogger(__name__)


def run_batch(settings: Settings, source: Path, destination: Path) -> None:
    """Raises `Fault`. A line that fails gets an error record, and raises nothing."""
    next(read_input(source, settings), None)  # an unreadable input must not create the output
    if destination.exists() and source.samefile(destination):
        raise Fault("batch-output", f"{source} is both input and output", "name two files")
    with open_output(destination) as output:
        run = _BatchRun(settings, source, output)
        run.count()
        if run.counts["earlier"]:
            log.info("%d request(s) are already answered in %s", run.counts["earlier"], destination)
        if run.counts["to run"]:
            run.answer()
        else:  # no need to load the model
            run.record_malformed()
        output.sort()
        answered = output.count_earlier_answers() + run.counts["answered"]
    failed = run.counts["failed"]
    level = logging.WARNING if failed else logging.INFO
    log.log(level, "%s has %d answer(s) and %d error record(s)", destination, answered, failed)


class _BatchRun:
    """One run over a batch file. It checks the input before the model loads, then answers it."""

    def __init__(self, settings: Settings, source: Path, output: OutputFile) -> None:
        self.counts: Counter[str] = Counter()
        self._settings = settings
        self._source = source
        self._output = output

    def count(self) -> None:
        for line in self._lines():
            if isinstance(line.request, RequestError):
                self.counts["malformed"] += 1
            else:
                self.counts["earlier" if self._output.claim_answer(line) else "to run"] += 1
        for line in self._malformed_lines():  # only now is it known which answers are claimed
            self._output.check_unanswered(line)

    def record_malformed(self) -> None:
        for line in self._lines():
            if isinstance(line.request, RequestError):
                self._record_error(line, line.request)

    def answer(self) -> None:
        total = self.counts["to run"] + self.counts["malformed"]
        with closing(EngineThread(self._settings)) as engine:
            engine.started.result()
            with request_progress(total, bar=not self._settings.json_output) as advance:
                engine.submit(partial(self._answer_all, advance)).result()

    def _record_error(self, line: InputLine, error: RequestError) -> None:
        self._output.append(line, encode_error(line, error))
        self.counts["failed"] += 1

    def _malformed_lines(self) -> Iterator[InputLine]:
        if self.counts["malformed"]:
            yield from (line for line in self._lines() if isinstance(line.request, RequestError))

    def _lines(self) -> Iterator[InputLine]:
        for line in read_input(self._source, self._settings):
            is_request = not isinstance(line.request, RequestError)
            if is_request and (first := self._output.first_use(line)) != line.number:
                error = invalid("custom_id", f"is already used by line {first}")
                line = replace(line, id=f"{line.id}_{line.number}", request=error)
            yield line

    async def _answer_all(self, advance: Advance, handler: RequestHandler) -> None:
        async def process(line: InputLine) -> None:
            await asyncio.sleep(0)  # or many bad or answered lines in a row would block the loop
            try:
                if isinstance(line.request, RequestError):
                    raise line.request
                if self._output.claim_answer(line):
                    return
                reply = await jobs.complete(handler, *line.request)
            except RequestError as error:
                self._record_error(line, error)
                advance(0)
            else:
                self._output.append(line, encode_reply(line, reply))
                self.counts["answered"] += 1
                generates = isinstance(line.request[0], Endpoint)
                advance(reply.usage.completion_tokens if generates else 0)

        await jobs.for_each(handler, self._lines(), process)
