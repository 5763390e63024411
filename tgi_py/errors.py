"""The errors that are reported to a user in a sentence, never as a traceback."""

from collections.abc import Sequence
from typing import Any


class Fault(Exception):
    """A problem that the operator can fix, in the weights, the flags or the machine.

    `code` is stable, in kebab case, and listed in docs/troubleshooting.md. It is for people and
    logs: code that must tell faults apart tests for a subclass of `TypedFault`.
    """

    def __init__(self, code: str, problem: str, remedy: str) -> None:
        super().__init__(code, problem, remedy)
        self.code = code
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem.rstrip('.')}: {self.remedy.rstrip('.')}. [{self.code}]"


class Faults(Fault):
    """Several faults found in one pass. Its fields are the first one's, and it prints them all."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults[0].code, faults[0].problem, faults[0].remedy)
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    def __reduce__(self) -> tuple[Any, ...]:
        return Faults, (self.faults,)


def first_fault(fault: Fault) -> Fault:
    """The fault itself, or the first of a `Faults`, which `except SomeFault` would miss."""
    return first_fault(fault.faults[0]) if isinstance(fault, Faults) else fault


def first_line(error: BaseException | str) -> str:
    """As much of a library's message as fits in a sentence of ours."""
    return str(error).strip().partition("\n")[0][:300]


_TYPE_BY_CODE: dict[str, type["TypedFault"]] = {}


class TypedFault(Fault):
    """A fault that some caller handles. Each subclass fixes its `code` as a class attribute."""

    def __init_subclass__(cls) -> None:
        if code := vars(cls).get("code"):
            _TYPE_BY_CODE[code] = cls

    def __init__(self, problem: str, remedy: str) -> None:
        super().__init__(self.code, problem, remedy)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problem, self.remedy)


def rebuild_fault(code: str, problem: str, remedy: str) -> Fault:
    """Makes a fault from its fields, as when it came from another process, with its own type."""
    if fault_type := _TYPE_BY_CODE.get(code):
        return fault_type(problem, remedy)
    return Fault(code, problem, remedy)


class FileChanged(TypedFault):
    """A file was replaced while it was being read, so reading it again may succeed.

    It is not in `store.errors` because the model loader, which handles it, may not import `store`.
    """

    code = "file-changed"


class RequestError(Exception):
    """An error that fails one request and no other. `error_type` and `status` are TGI's."""

    status = 424
    error_type = "generation"

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field


class InvalidRequest(RequestError):
    """A request that the caller must change. The message names the field."""

    status = 422
    error_type = "validation"


class TemplateError(InvalidRequest):
    """The chat template is missing, or could not render the request's messages."""

    error_type = "template_error"


class Forbidden(RequestError):
    """The caller may not use what the request names."""

    status = 403
    error_type = "forbidden"


class Overloaded(RequestError):
    """The server is at its limit of concurrent requests. The caller may retry later."""

    status = 429
    error_type = "overloaded"


class Unavailable(RequestError):
    """The server is draining, or its shards cannot be restarted."""

    status = 503
    error_type = "healthcheck"
