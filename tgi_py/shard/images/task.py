"""An image that is being encoded in turns, between the steps of the running requests."""

from collections.abc import Generator
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from time import perf_counter

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.grpc_errors import as_fault

# A turn may last this long, or as long as a step: the scheduler's chunks pause streams as much.
MIN_TURN_SECONDS = 0.05


class EncodeTask:
    """Runs slices on the worker's thread. Cancelling `result`, from any thread, stops it."""

    def __init__(self, slices: Generator[None, None, None]) -> None:
        self.result: Future[None] = Future()
        self._slices = slices

    def take_turn(self, step_seconds: float) -> bool:
        """Runs one slice, and more while they fit in the turn. Returns whether any are left."""
        now = perf_counter()
        deadline = now + max(MIN_TURN_SECONDS, step_seconds)
        while not self.result.done():
            with suppress(InvalidStateError):  # it was cancelled meanwhile
                self._advance()
            slice_started_at, now = now, perf_counter()
            if now + (now - slice_started_at) > deadline and not self.result.done():
                return True
        self._slices.close()
        return False

    def _advance(self) -> None:
        try:
            next(self._slices)
        except StopIteration:
            self.result.set_result(None)
        except InvalidRequest as error:
            self.result.set_exception(error.with_traceback(None))
        except Exception as error:  # as a new error, whose traceback holds none of the tensors
            self.result.set_exception(as_fault(error, "encoding an image"))
