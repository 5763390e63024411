"""Flags and variables to `Settings`. A flag wins over its variable."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from tgi_py.errors import Fault
from tgi_py.front.startup.configure import Configuration, configure
from tgi_py.settings.flags import FLAGS, Flag
from tgi_py.settings.retired import NOTICED, NOTICED_VARIABLES, REFUSED
from tgi_py.settings.values import PORT, SWITCH

SAGEMAKER_PORT = 8080

Words = Mapping[str, Any]  # what `Parser.read` found
Variables = Mapping[str, str]


def read_launch(words: Words, variables: Variables, mode: str = "tgi") -> Configuration:
    """Raises `Faults`, with all that is wrong."""
    variables, notices = _meant_for_us(variables)
    faults = [
        Fault("flag-refused", f"{name} is refused, since {flag.help}", "leave it out")
        for flag in REFUSED
        if (name := _used(flag, words, variables))
    ]
    idle = [(_used(flag, words, variables), flag.help) for flag in NOTICED]
    idle += [(name, why) for name, why in NOTICED_VARIABLES.items() if name in variables]
    notices += [f"{name} has no effect: {why}" for name, why in idle if name]

    values: dict[str, Any] = {"mode": mode}
    if "HF_MODEL_ID" in variables:
        values["port"] = SAGEMAKER_PORT
    for flag in FLAGS:
        try:
            values |= _read(flag, words, variables)
        except Fault as fault:
            faults.append(fault)
    return configure(values, faults, notices)


def sagemaker_variables(variables: Variables) -> Variables:
    """SageMaker calls a port of its own, whatever the image sets."""
    if not (variables.get("HF_MODEL_ID") or variables.get("MODEL_ID")):
        found = "The lone word `serve` is SageMaker's way to start, and HF_MODEL_ID is not set"
        raise Fault("bad-flag", found, "set it to a Hub id, or to /opt/ml/model")
    return {**variables, "PORT": variables.get("SAGEMAKER_BIND_TO_PORT") or str(SAGEMAKER_PORT)}


def _meant_for_us(variables: Variables) -> tuple[Variables, list[str]]:
    """Leaves out what Docker and Kubernetes set under the names of our variables."""
    kept, notices = {name: value for name, value in variables.items() if value}, []
    if "AIP_HTTP_PORT" in kept:  # Vertex AI's, which must win over the image's
        kept.pop("PORT", None)
    if not _is_address(kept.get("HOSTNAME", "localhost")):
        del kept["HOSTNAME"]
    for name in (
        name for flag in FLAGS if flag.kind.metavar == PORT.metavar for name in flag.variables
    ):
        if kept.get(name, "").startswith("tcp://"):
            notices.append(f"{name} is ignored: {kept.pop(name)} is a Kubernetes service's address")
    return kept, notices


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True


def _given(flag: Flag, words: Words, variables: Variables) -> dict[str, list[str]]:
    """The texts given for a flag, by the spelling or variable that gave them."""
    typed = {name: words[name] for name in flag.spellings if words.get(name)}
    found = [name for name in flag.variables if name in variables]
    return typed or {name: [variables[name]] for name in found[:1]}


def _used(flag: Flag, words: Words, variables: Variables) -> str | None:
    """The name by which a retired flag was given. A switch that is off does not count."""
    for name, texts in _given(flag, words, variables).items():
        if flag.kind is not SWITCH or texts[-1].lower() not in ("false", "0"):
            return name
    return None


def _read(flag: Flag, words: Words, variables: Variables) -> dict[str, Any]:
    found = {}
    for name, texts in _given(flag, words, variables).items():
        parsed = [flag.kind.read(name, text) for text in texts]
        found[name] = sum(parsed, ()) if flag.kind.repeats else parsed[-1]
    if len(set(found.values())) > 1:
        raise Fault("flags-conflict", f"{' and '.join(found)} are one setting", "give only one")
    return {flag.field: found.popitem()[1]} if found else {}
