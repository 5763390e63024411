"""Converts a shard's errors to gRPC statuses, and back."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from grpclib import GRPCError, Status
from msgspec import json

from tgi_py.errors import Fault, Faults, InvalidRequest, Overloaded, rebuild_fault

MEMORY_ADVICE = (
    "lower --max-batch-total-tokens or --max-batch-prefill-tokens, "
    "pass --quantize int8, or give the server more memory"
)
# A status message travels in an HTTP/2 header, whose size is limited.
_MAX_FAULTS = 12
_MAX_CHARACTERS = 1500

log = logging.getLogger(__name__)


def as_fault(error: Exception, activity: str) -> Fault:
    """Any exception as a `Fault` for the operator. Only an unexpected one logs its traceback.

    `activity` completes "A shard failed while ...".
    """
    if isinstance(error, Fault):
        return error
    kind = type(error).__name__
    summary = f"{kind}: {error}".splitlines()[0]
    if "MemoryError" in kind or "can't allocate memory" in summary:  # torch raises RuntimeError
        return Fault("shard-out-of-memory", f"A shard ran out of memory ({summary})", MEMORY_ADVICE)
    log.error("The shard failed while %s", activity, exc_info=error)
    return Fault(
        "shard-failed",
        f"A shard failed while {activity} ({summary})",
        "its traceback is in the log; if that shows no cause on your side, please report it",
    )


def pack_fault(fault: Fault) -> str:
    faults = fault.faults[:_MAX_FAULTS] if isinstance(fault, Faults) else (fault,)
    return json.encode([(f.code, f.problem[:_MAX_CHARACTERS], f.remedy) for f in faults]).decode()


def unpack_fault(text: str) -> Fault:
    faults = [rebuild_fault(*parts) for parts in json.decode(text)]
    return Faults(faults) if len(faults) > 1 else faults[0]


@contextmanager
def sending_errors(activity: str) -> Iterator[None]:
    """Turns an exception in a gRPC handler into the status that `received_error` decodes."""
    try:
        yield
    except GRPCError:
        raise
    except InvalidRequest as error:
        summary = json.encode([error.message[:_MAX_CHARACTERS], error.field])
        raise GRPCError(Status.INVALID_ARGUMENT, summary.decode()) from None
    except Overloaded as error:
        raise GRPCError(Status.RESOURCE_EXHAUSTED, error.message) from None
    except Exception as error:
        raise GRPCError(Status.FAILED_PRECONDITION, pack_fault(as_fault(error, activity))) from None


def received_error(error: GRPCError) -> Fault | InvalidRequest | Overloaded | None:
    """The error that the other side raised, or None if the call itself broke."""
    if error.status is Status.INVALID_ARGUMENT:
        message, field = json.decode(error.message or "")
        return InvalidRequest(message, field=field)
    if error.status is Status.RESOURCE_EXHAUSTED:
        return Overloaded(error.message or "")
    if error.status is Status.FAILED_PRECONDITION:
        return unpack_fault(error.message or "")
    return None
