"""Lists the public surface, one fact a line.

`python -m tests.surface.surface` adds what is new to released.txt. It never removes a line.
"""

import inspect
import io
import re
import tomllib
from contextlib import redirect_stdout, suppress
from pathlib import Path

import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

import tgi_py
from tests.support.fake_shard import Fake
from tests.support.server import ROOT, serve
from tgi_py.cli import main
from tgi_py.cli.doctor_report import DoctorReport
from tgi_py.cli.launch import read_launch
from tgi_py.front.api.grpc import public_pb2
from tgi_py.front.api.http import app
from tgi_py.settings.flags import FLAGS
from tgi_py.settings.retired import IGNORED
from tgi_py.telemetry.metrics import Metrics

RECORD = Path(__file__).with_name("released.txt")
MODES = ("tgi", "lorax")


def command_line():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    yield from (f"program {name}" for name in scripts)
    shared = {name for flag in FLAGS for name in flag.spellings}
    for command in main.COMMANDS:
        yield f"command {command}"
        with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
            main._dispatch([command, "--help"])
        own = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", text.getvalue(), re.MULTILINE))
        own -= set() if command == "bench" else shared  # it is a client, and has none of them
        yield from (f"command {command} {name}" for name in own)
    for flag in (*FLAGS, *IGNORED):
        yield from (f"flag {name}" for name in flag.spellings)
        yield from (f"variable {name}" for name in flag.variables)
        if "|" in flag.kind.metavar:
            yield from (f"flag --{flag.name} {value}" for value in flag.kind.metavar.split("|"))
    for mode in MODES:
        settings = msgspec.structs.asdict(read_launch({}, {}, mode).settings)
        yield from (f"default {mode} {name}={value!r}" for name, value in settings.items())
    yield from (f"doctor --json {name}" for name in DoctorReport.__struct_fields__)


def schema_fields(schema, components, path="", seen=()):
    """Each field's path with each type or constant that it may hold."""
    if name := schema.get("$ref", "").rpartition("/")[2]:
        if name not in seen:
            yield from schema_fields(components[name], components, path, (*seen, name))
        return
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from schema_fields(option, components, path, seen)
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    if schema.get("type") == "null":
        return
    if schema.get("type") not in (None, "object", "array"):
        yield f"{path}:{schema['type']}"
    elif not {"anyOf", "oneOf", "enum", "properties", "items"} & schema.keys():
        yield f"{path}:{schema.get('type', 'any')}"
    for name, field in schema.get("properties", {}).items():
        yield from schema_fields(field, components, f"{path}.{name}", seen)
    if isinstance(schema.get("items"), dict):
        yield from schema_fields(schema["items"], components, f"{path}[]", seen)


def http(model):
    yield from (f"route {route.line}" for route in app._routes())
    with serve(model, fake=Fake()) as server:
        document = server.get("/api-doc/openapi.json").json
        body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
        headers = server.post("/generate", body).headers
    yield from (f"header {name.lower()}" for name in headers if name.lower().startswith("x-"))
    components = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parts = {"takes": operation.get("requestBody", {})}
            parts["gives"] = operation["responses"].get("200", {})
            for verb, part in parts.items():
                for media_type, content in part.get("content", {}).items():
                    kind = "streams" if media_type == "text/event-stream" else verb
                    fields = schema_fields(content.get("schema", {}), components)
                    yield from (f"route {method.upper()} {path} {kind} {each}" for each in fields)


def metrics():
    for mode in MODES:
        for name, instrument in Metrics(mode, 1, 2).instruments():
            yield f"metric {name} {instrument.kind}"
            if instrument.label:
                yield from (f"metric {name} {instrument.label}={v}" for v in instrument.values)


def grpc():
    file = FileDescriptorProto.FromString(public_pb2.DESCRIPTOR.serialized_pb)
    for service in file.service:
        for method in service.method:
            reply = f"{'stream ' * method.server_streaming}{method.output_type}"
            yield f"grpc {file.package}.{service.name}/{method.name} {method.input_type} {reply}"
    scopes = [(file.package, file.message_type, file.enum_type)]
    for scope, messages, enums in scopes:
        for enum in enums:
            yield from (f"grpc {scope}.{enum.name}.{v.name}={v.number}" for v in enum.value)
        for message in messages:
            scopes.append((f"{scope}.{message.name}", message.nested_type, message.enum_type))
            for field in message.field:
                kind = field.type_name or FieldDescriptorProto.Type.Name(field.type)
                label = "repeated " * (field.label == field.LABEL_REPEATED)
                yield f"grpc {scope}.{message.name}.{field.name}={field.number} {label}{kind}"


def python():
    for name in tgi_py.__all__:
        yield f"python {name}"
        if not inspect.isclass(value := getattr(tgi_py, name)):
            continue
        own = {key for base in value.__mro__ if "tgi_py" in base.__module__ for key in vars(base)}
        for key in (key for key in own if key == "__init__" or not key.startswith("_")):
            yield f"python {name}.{key}"
            if inspect.isfunction(member := getattr(value, key)):
                parameters = list(inspect.signature(member).parameters.values())[1:]
                for index, each in enumerate(parameters):
                    place = f"{index}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
                    yield f"python {name}.{key}({place}{each.replace(annotation=each.empty)})"


def current(model):
    return {*command_line(), *http(model), *metrics(), *grpc(), *python()}


def recorded():
    return set(RECORD.read_text("utf-8").splitlines())


if __name__ == "__main__":
    from tests.support.snapshots import snapshot

    lines = recorded() | current(snapshot("HuggingFaceTB/SmolLM2-135M-Instruct"))
    RECORD.write_text("".join(f"{line}\n" for line in sorted(lines)), "utf-8")
