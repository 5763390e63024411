"""The schema that a grammar holds a tool's arguments to."""

from tgi_py.errors import InvalidRequest
from tgi_py.front.schemas.keywords import Schema
from tgi_py.front.schemas.rewrite import DEFINITIONS, UnenforceableSchema, enforceable_schema


def tool_schema(name: str, parameters: Schema | None, *, strict: bool = False) -> Schema:
    """A tool's `parameters` as `enforceable_schema` gives them, and always of an object.

    The result has `type` and `properties`. A tool without parameters takes only `{}`. Raises
    `InvalidRequest`, which names the tool and the keyword, if a strict schema cannot be enforced.
    It takes about a millisecond for each kilobyte, so give a long list of tools to a thread.
    """
    given = {key: value for key, value in (parameters or {}).items() if key != "nullable"}
    try:
        schema = enforceable_schema(given, strict=strict)
    except UnenforceableSchema as error:
        message = f"`tools` has the strict tool {name!r}, whose {error}"
        raise InvalidRequest(message, field="tools") from None
    # pydantic writes a recursive model as one reference.
    if "$ref" in schema and schema.keys() <= {"$ref", "$defs", "type"}:
        target = schema["$defs"][schema["$ref"].removeprefix(DEFINITIONS)]
        schema = target | {"$defs": schema["$defs"]} if target else schema
    if all(key == "type" or not value for key, value in schema.items()):
        schema = {"additionalProperties": schema.get("additionalProperties", False)}
    return {"type": "object", "properties": {}} | schema | {"type": "object"}
