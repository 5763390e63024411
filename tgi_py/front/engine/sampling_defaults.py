"""The sampling settings that a model recommends in its generation_config.json."""

import logging
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from tgi_py.front.text.files import Files, read_object
from tgi_py.settings import Settings

log = logging.getLogger(__name__)

_FILE = "generation_config.json"


class SamplingDefaults(Struct, frozen=True, omit_defaults=True):
    """What a sampled request gets for each field that it leaves unset. The defaults are neutral."""

    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] = 0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0


def read_sampling_defaults(files: Files, settings: Settings) -> SamplingDefaults:
    """The model's defaults under `--generation-config auto`. A bad value is skipped."""
    config = read_object(files, _FILE) if settings.generation_config == "auto" else {}
    valid = {}
    for field in SamplingDefaults.__struct_fields__:
        if (value := config.get(field)) is None:
            continue
        try:
            checked = msgspec.convert({field: value}, SamplingDefaults, strict=False)
        except msgspec.ValidationError as error:
            log.warning("%s has a %s that is not used: %s", _FILE, field, error)
        else:
            valid[field] = getattr(checked, field)
    defaults = SamplingDefaults(**valid)
    if changed := msgspec.to_builtins(defaults):
        log.info(
            "Sampled requests default to %s, from %s; --generation-config none turns that off",
            ", ".join(f"{field} {value:g}" for field, value in changed.items()),
            _FILE,
        )
    return defaults
