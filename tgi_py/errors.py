"""Failures that are reported in a sentence, never as a traceback."""

from collections.abc import Sequence
from typing import Any


class Fault(Exception):
    """Something that the operator can mend: in the weights, the flags or the machine.

    `code` is stable, in kebab case, and listed in docs/troubleshooting.md.
    """

    def __init__(self, code: str, problem: str, remedy: str) -> None:
        super().__init__(code, problem, remedy)
        self.code = code
        self.problem = problem
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.problem.rstrip('.')}: {self.remedy.rstrip('.')}. [{self.code}]"


class Faults(Fault):
    """Several faults found in one pass. It reads as the first, and prints them all."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults[0].code, faults[0].problem, faults[0].remedy)
        self.faults = tuple(faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    def __reduce__(self) -> tuple[Any, ...]:
        return Faults, (self.faults,)


class RequestError(Exception):
    """Fails one request and no other. `error_type` and `status` are TGI's."""

    status = 424
    error_type = "generation"

    def __init__(self, message: str, *, field: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.field = field


class InvalidRequest(RequestError):
    """The caller must change the request. The message names the field."""

    status = 422
    error_type = "validation"


class TemplateError(InvalidRequest):
    error_type = "template_error"


class Forbidden(RequestError):
    """The caller may not use what the request names."""

    status = 403
    error_type = "forbidden"


class Overloaded(RequestError):
    status = 429
    error_type = "overloaded"


class Unavailable(RequestError):
    """The server is draining, or its shards cannot be restarted."""

    status = 503
    error_type = "healthcheck"
