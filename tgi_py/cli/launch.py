"""Reads the configuration from arguments and environment variables. Arguments take precedence."""

import ipaddress
from collections.abc import Mapping
from typing import Any

from tgi_py.errors import Fault
from tgi_py.front.startup.configure import Configuration, configure
from tgi_py.settings.flags import FLAGS, Flag
from tgi_py.settings.retired import IGNORED, IGNORED_VARIABLES, REFUSED
from tgi_py.settings.values import PORT, SWITCH

SAGEMAKER_PORT = 8080
# SageMaker kills the container 30 s after SIGTERM, and the shards need a few of those to stop.
SAGEMAKER_DRAIN_SECONDS = 20

ParsedArgs = Mapping[str, Any]  # the result of `Parser.read`
Variables = Mapping[str, str]


def read_launch(args: ParsedArgs, variables: Variables, mode: str = "tgi") -> Configuration:
    """Parses and validates every flag. Raises `Faults`, with all the errors at once."""
    variables, notices = _drop_platform_variables(variables)
    faults = [
        Fault("flag-refused", f"{name} is refused, since {flag.help}", "leave it out")
        for flag in REFUSED
        if (name := _used_name(flag, args, variables))
    ]
    ignored = [(_used_name(flag, args, variables), flag.help) for flag in IGNORED]
    ignored += [(name, reason) for name, reason in IGNORED_VARIABLES.items() if name in variables]
    notices += [f"{name} has no effect: {reason}" for name, reason in ignored if name]

    if model := args.get("MODEL"):
        if others := [name for name in ("--model-id", "--model") if args.get(name)]:
            problem = f"The argument {model!r} and {others[0]} both name the model"
            faults.append(Fault("flags-conflict", problem, "give only one"))
        args = {**args, "--model-id": [model], "--model": None}
    if mode == "tgi" and (model or args.get("--model")):  # vLLM's ways to name the model
        mode = "openai"
    values: dict[str, Any] = {"mode": mode}
    if "HF_MODEL_ID" in variables:
        values["port"] = SAGEMAKER_PORT
    for flag in FLAGS:
        try:
            values |= _read(flag, args, variables)
        except Fault as fault:
            faults.append(fault)
    for name in ("--served-model-name", "--lora-modules"):
        if "model_id" not in values and len(args.get(name) or ()) > 1:
            problem = f"{name} took every word after it, and no model is named"
            faults.append(Fault("bad-flag", problem, "put the model before the flags"))
    if artifacts := variables.get("AIP_STORAGE_URI"):
        if "model_id" in values:
            if values["model_id"] != artifacts:
                notices.append("AIP_STORAGE_URI has no effect: the model is named otherwise")
        elif artifacts.startswith("gs://"):
            faults.append(_cloud_storage_fault(artifacts))
        else:
            values["model_id"] = artifacts
    return configure(values, faults, notices)


def _cloud_storage_fault(uri: str) -> Fault:
    return Fault(
        "vertex-storage",
        f"Vertex AI gives the model as AIP_STORAGE_URI={uri}, and Cloud Storage cannot be read",
        "set MODEL_ID to a Hub id, an s3:// address or a folder that you have copied it to",
    )


def sagemaker_defaults(variables: Variables) -> Variables:
    """The environment, with a drain that ends before SageMaker's SIGKILL unless one is set."""
    name = "GRACEFUL_TERMINATION_TIMEOUT"
    return {**variables, name: variables.get(name) or str(SAGEMAKER_DRAIN_SECONDS)}


def sagemaker_variables(variables: Variables) -> Variables:
    """The environment under SageMaker, whose fixed port overrides the image's `PORT`."""
    if not (variables.get("HF_MODEL_ID") or variables.get("MODEL_ID")):
        problem = "The lone word `serve` is SageMaker's way to start, and HF_MODEL_ID is not set"
        raise Fault("bad-flag", problem, "set it to a Hub id, or to /opt/ml/model")
    port = variables.get("SAGEMAKER_BIND_TO_PORT") or str(SAGEMAKER_PORT)
    return sagemaker_defaults({**variables, "PORT": port})


def _drop_platform_variables(variables: Variables) -> tuple[Variables, list[str]]:
    """Drops empty variables, and those that Docker and Kubernetes set under our names."""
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


def _raw_values(flag: Flag, args: ParsedArgs, variables: Variables) -> dict[str, list[str]]:
    """The unparsed values of a flag, by the spelling or environment variable that gave them."""
    from_args = {name: args[name] for name in flag.spellings if args.get(name)}
    names = [name for name in flag.variables if name in variables]
    return from_args or {name: [variables[name]] for name in names[:1]}


def _used_name(flag: Flag, args: ParsedArgs, variables: Variables) -> str | None:
    """The name by which a retired flag was given. A switch that is off does not count."""
    for name, texts in _raw_values(flag, args, variables).items():
        if flag.kind is not SWITCH or texts[-1].lower() not in ("false", "0"):
            return name
    return None


def _read(flag: Flag, args: ParsedArgs, variables: Variables) -> dict[str, Any]:
    """`{field: value}` for a flag that was given, or else `{}`. Raises `Fault`."""
    by_name = {}
    for name, texts in _raw_values(flag, args, variables).items():
        kind = flag.kind_of(name)
        parsed = [kind.read(name, text) for text in texts]
        if (value := sum(parsed, ()) if kind.repeats else parsed[-1]) is not None:
            by_name[name] = value
    if len(set(by_name.values())) > 1:
        raise Fault("flags-conflict", f"{' and '.join(by_name)} are one setting", "give only one")
    return {flag.field: by_name.popitem()[1]} if by_name else {}
