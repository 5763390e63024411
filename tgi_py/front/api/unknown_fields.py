"""Tells the operator of request fields that the server ignores, once for each name."""

import logging
from functools import cache

import msgspec
from msgspec import Raw, Struct

log = logging.getLogger(__name__)

MAX_LOGGED_NAMES = 100  # in the life of the process, since callers choose the names
_MAX_NAME_LENGTH = 64

_top_level = msgspec.json.Decoder(dict[str, Raw]).decode
_logged: set[str] = set()


def log_unknown_fields(body: bytes, kind: type) -> None:
    """Logs the top-level fields of a valid body that `kind` lacks. Values are never logged."""
    if len(_logged) >= MAX_LOGGED_NAMES or not issubclass(kind, Struct):
        return
    try:
        fields = _top_level(body)
    except ValueError:  # bad UTF-8 in a name, which decoding the struct skipped unread
        return
    for name in sorted(fields.keys() - _field_names(kind))[:MAX_LOGGED_NAMES]:
        shown = name[:_MAX_NAME_LENGTH]
        if shown in _logged or bytes(fields[name]) == b"null":
            continue
        _logged.add(shown)
        log.warning("Requests have the unknown field %a, which is ignored", shown)
        if len(_logged) == MAX_LOGGED_NAMES:
            log.warning("No more unknown fields are logged, after %d", MAX_LOGGED_NAMES)
            return


@cache
def _field_names(kind: type[Struct]) -> frozenset[str]:
    return frozenset(kind.__struct_encode_fields__)
