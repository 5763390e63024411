"""Random JSON: values that fit a msgspec type, and changes to a document."""

import copy

from msgspec import inspect

TEXTS = (
    *("", " ", "a", "f", "0", "-1", "\0", "\n", "é🙂", "a" * 300, "{", "{}", "[]", '{"a":1}', "(a"),
    *("<|im_end|>", "<think>", "user", "assistant", "tool", "system", "object", "string", "array"),
    *("#", "#/$defs/a", "^a+$", 'start: "a"', 'root ::= "a"', "data:,", "auto", "none", "F4", "U8"),
)
NUMBERS = (0, 1, 1, 2, 3, -1, 7, 2**31 - 1, 2**31, 2**63, 2**64, -(2**63), 10**30)
FLOATS = (0.0, 0.5, 1.0, 1.5, -1.0, 1e-320, 1e308, -1e308)
KEYS = (
    *("type", "properties", "required", "items", "prefixItems", "enum", "const", "$ref", "$defs"),
    *("anyOf", "oneOf", "allOf", "not", "if", "pattern", "patternProperties", "propertyNames"),
    *("additionalProperties", "unevaluatedProperties", "format", "minLength", "maxItems", "a", "1"),
    *("minimum", "exclusiveMaximum", "multipleOf", "nullable", "x-guidance", "enable_thinking"),
)


def anything(rng, depth=0):
    match rng.randrange(7 if depth < 4 else 4):
        case 0:
            return rng.choice((None, True, False))
        case 1:
            return rng.choice(NUMBERS + FLOATS)
        case 2 | 3:
            return rng.choice(TEXTS)
        case 4:
            return [anything(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {rng.choice(KEYS): anything(rng, depth + 1) for _ in range(rng.randrange(4))}


def fitting(kind, rng):
    """A value of a `msgspec.inspect` type, though perhaps outside its bounds."""
    match kind:
        case inspect.Metadata():
            return fitting(kind.type, rng)
        case inspect.UnionType():
            return fitting(rng.choice(kind.types), rng)
        case inspect.LiteralType():
            return rng.choice(kind.values)
        case inspect.StructType():
            fields = [each for each in kind.fields if each.required or rng.random() < 0.4]
            tag = {kind.tag_field: kind.tag} if kind.tag_field else {}
            return tag | {each.encode_name: fitting(each.type, rng) for each in fields}
        case inspect.CollectionType():
            return [fitting(kind.item_type, rng) for _ in range(rng.choice((0, 1, 1, 2, 3)))]
        case inspect.DictType():
            keys = rng.sample(KEYS, rng.randrange(4))
            return {key: fitting(kind.value_type, rng) for key in keys}
    choices = {
        inspect.StrType: TEXTS,
        inspect.IntType: NUMBERS,
        inspect.FloatType: FLOATS,
        inspect.BoolType: (True, False),
        inspect.NoneType: (None,),
    }.get(type(kind))
    return rng.choice(choices) if choices else anything(rng)


def change(document, rng):
    """Replaces, drops, adds or copies one value, anywhere inside a list or an object."""
    places = list(_places(document))
    if not places:
        return
    parent, key = rng.choice(places)
    match rng.randrange(4):
        case 0:
            parent[key] = anything(rng)
        case 1:
            del parent[key]
        case 2 if isinstance(parent, dict):
            parent[rng.choice(KEYS)] = anything(rng)
        case _:
            other, other_key = rng.choice(places)
            parent[key] = copy.deepcopy(other[other_key])


def _places(value, depth=0):
    if isinstance(value, dict | list) and depth < 20:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key], depth + 1)
