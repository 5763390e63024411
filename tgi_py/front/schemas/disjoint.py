"""Proves that no value fits two options of a `oneOf`, which may then be compiled as an `anyOf`."""

from collections.abc import Container, Mapping, Sequence
from itertools import permutations

from tgi_py.front.schemas.keywords import (
    KEYWORDS_BY_TYPE,
    Schema,
    Subschema,
    declared_types,
    listed_values,
    type_of,
)

_MAX_STEPS = 50_000  # for one caller's schema; what is not proven by then counts as overlapping
_MAX_DEPTH = 12


class DisjointnessProver:
    """Compares rewritten schemas by their types, listed values and required properties.

    Each comparison is between what the grammar can write (`written`) and what a validator would
    accept (`accepted`). They differ in the objects whose `id` is in `closed`: the grammar writes
    only their listed properties, while a validator accepts others too.
    """

    def __init__(self, definitions: Mapping[str, Subschema], closed: Container[int]) -> None:
        self._definitions = definitions  # by `$ref`
        self._closed = closed
        self._steps = 0

    def are_disjoint(self, options: Sequence[Subschema], siblings: Schema) -> bool:
        """Whether a value written for one option, and for `siblings`, fits no other option."""
        constants = [option.get("const") for option in options if isinstance(option, dict)]
        if len({value for value in constants if isinstance(value, str | int)}) == len(options):
            return True  # an enum with a title for each value, which can have thousands
        return all(
            self._disjoint([siblings, written], [accepted], 0)
            for written, accepted in permutations(options, 2)
        )

    def _disjoint(self, written: list[Subschema], accepted: list[Subschema], depth: int) -> bool:
        """Each side is a list of schemas that a value must all fit."""
        if depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return False
        left, right = self._flatten(written), self._flatten(accepted)
        if left is None or right is None:
            return True
        types, values = set(KEYWORDS_BY_TYPE), None
        for part in (*left, *right):
            types &= declared_types(part)
            if (listed := listed_values(part)) is not None:
                self._steps += len(listed) // 16
                keys = {_value_key(value) for value in listed}
                values = keys if values is None else values & keys
        if values is not None:
            types &= {kind for kind, _ in values}
        if not types:
            return True
        required = {name for part in (*left, *right) for name in part.get("required", ())}
        if types == {"object"} and any(
            self._disjoint(
                [self._property(part, name, id(part) in self._closed) for part in left],
                [self._property(part, name, closed=False) for part in right],
                depth + 1,
            )
            for name in sorted(required)
        ):
            return True
        if cases := _split_union(left):
            return all(self._disjoint(case, accepted, depth + 1) for case in cases)
        if cases := _split_union(right):
            return all(self._disjoint(written, case, depth + 1) for case in cases)
        return False

    def _flatten(self, schemas: list[Subschema]) -> list[Schema] | None:
        """The schemas, with all that their `$ref` and `allOf` add. None if one is `false`."""
        pending, parts = list(schemas), {}
        for schema in pending:
            self._steps += 1
            if schema is False:
                return None
            if isinstance(schema, dict) and id(schema) not in parts:
                parts[id(schema)] = schema
                pending += schema.get("allOf", ())
                pending += [self._definitions[schema["$ref"]]] if "$ref" in schema else []
        return list(parts.values())

    @staticmethod
    def _property(schema: Schema, name: str, closed: bool) -> Subschema:
        other = "patternProperties" in schema or schema.get("additionalProperties", not closed)
        found: Subschema = schema.get("properties", {}).get(name, other)
        return found


def _split_union(parts: list[Schema]) -> list[list[Subschema]]:
    """One case for each option of the first `anyOf`, or no case if there is none."""
    union = next((part for part in parts if "anyOf" in part), None)
    if union is None:
        return []
    # What `$ref` and `allOf` add is among the parts already, and would bring the union back.
    others = [part for part in parts if not {"$ref", "allOf"} & part.keys() and part is not union]
    rest = {key: value for key, value in union.items() if key not in ("anyOf", "$ref", "allOf")}
    return [[*others, rest, option] for option in union["anyOf"]]


def _value_key(value: object) -> tuple[str, object]:
    """Equal for equal JSON values. All arrays count as equal, and so do all objects."""
    return type_of(value), None if isinstance(value, list | dict) else value
