"""JSON Schema's keywords, by the type that they constrain and by whether llguidance has them."""

from typing import Any

Schema = dict[str, Any]
Subschema = Schema | bool

# "integer" is a kind of "number", and has its keywords.
KEYWORDS_BY_TYPE = {
    "null": (),
    "boolean": (),
    "string": ("minLength", "maxLength", "format", "pattern"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("minProperties", "maxProperties", "propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
TYPES = (*KEYWORDS_BY_TYPE, "integer")
COMBINATORS = ("allOf", "anyOf", "oneOf")
# Any keyword that is in neither table is an annotation, which constrains nothing.
FOR_EVERY_TYPE = (
    *("type", "enum", "const", "$ref", *COMBINATORS),
    *("not", "if", "$dynamicRef", "$recursiveRef"),
)

# llguidance has none of these. `propertyNames` can often be written with other keywords.
UNSUPPORTED = (
    *("uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("not", "if", "$dynamicRef", "$recursiveRef"),
)
# The formats that llguidance enforces. Any other is an annotation.
FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)

_TYPE_OF_VALUE = {
    type(None): "null",
    bool: "boolean",
    str: "string",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}


def type_of(value: object) -> str:
    return _TYPE_OF_VALUE[type(value)]


def declared_types(schema: Schema) -> set[str]:
    """The types that a valid `type` allows, or all of them. An integer counts as a number."""
    declared = schema.get("type", TYPES)
    names = [declared] if isinstance(declared, str) else declared
    return {"number" if name == "integer" else name for name in names}


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of `const` or `enum`, or None if the schema has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")
