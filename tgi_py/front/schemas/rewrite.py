"""Rewrites a JSON Schema with only the keywords that llguidance enforces."""

import logging
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

from tgi_py.front.schemas.disjoint import DisjointnessProver
from tgi_py.front.schemas.keywords import (
    COMBINATORS,
    FOR_EVERY_TYPE,
    FORMATS,
    KEYWORDS_BY_TYPE,
    TYPES,
    UNSUPPORTED,
    Schema,
    Subschema,
    declared_types,
    listed_values,
    type_of,
)
from tgi_py.front.schemas.probe import Probe
from tgi_py.front.schemas.references import Scope
from tgi_py.protocol.turn_grammar import MAX_PATTERN_LENGTH

log = logging.getLogger(__name__)

# Of subschemas, through `$ref`s too. llguidance recurses as deep, on a stack that can overflow.
MAX_SCHEMA_DEPTH = 100
DEFINITIONS = "#/$defs/"

_VERSIONED_UUID = re.compile(r"uuid([1-8])")  # pydantic's formats
_SHAPES: dict[str, type | tuple[type, ...]] = {
    "$ref": str,
    "items": (dict, bool, list),
    **dict.fromkeys(("enum", "prefixItems", *COMBINATORS), list),
    **dict.fromkeys(("properties", "patternProperties"), dict),
    **dict.fromkeys(("additionalProperties", "additionalItems", "propertyNames"), (dict, bool)),
}
# Where one of these is dropped, an object may need properties that it does not list.
_MAY_ADD_PROPERTIES = {"if", "dependencies", "dependentRequired", "dependentSchemas"}
# Beside `$ref` or a combinator, these describe the same objects as it does.
_DESCRIBE_OBJECTS = {"properties", "required", "items", "prefixItems", "patternProperties"}


class UnenforceableSchema(Exception):
    """A strict schema has a keyword that no grammar can enforce. The message says which, where."""


def enforceable_schema(schema: Schema, *, strict: bool) -> Schema:
    """A copy of `schema` that llguidance accepts.

    If `strict`, every value that fits the copy fits `schema`, or `UnenforceableSchema` is raised.
    Otherwise the keywords that cannot be enforced are left out, and the rest hold.

    The copy has no annotations, `oneOf` or `nullable`. Each `$ref` in it is `#/$defs/N`, so any
    of its subschemas stands alone once it is given the copy's `$defs`. An object that lists
    properties allows no others, as in TGI: a model that starts to invent them may never stop.
    """
    rewriter = _Rewriter(strict)
    root = rewriter.rewrite(schema, _Place(Scope.of(schema)))
    rewriter.finish()
    root = root if isinstance(root, dict) else {"allOf": [root]}
    definitions = {ref.removeprefix(DEFINITIONS): each for ref, each in rewriter.by_ref.items()}
    return root | {"$defs": definitions} if definitions else root


@dataclass(frozen=True, slots=True)
class _Place:
    """Where a subschema is in the caller's schema."""

    scope: Scope
    pointer: str = "#"
    depth: int = 0
    intersected: bool = False  # a value must fit other keywords beside this subschema

    def child(self, step: str, intersected: bool = False) -> Self:
        pointer = f"{self.pointer}/{step}"[-200:]
        return replace(self, pointer=pointer, depth=self.depth + 1, intersected=intersected)


class _Rewriter:
    """Rewrites one schema. Call `finish` once its root has been rewritten."""

    def __init__(self, strict: bool) -> None:
        self.by_ref: dict[str, Subschema] = {}  # the finished definitions
        self._strict = strict
        self._probe = Probe()
        self._refs: dict[int, str] = {}  # by the `id` of the caller's subschema
        self._closable: list[Schema] = []
        self._one_ofs: list[tuple[list[Subschema], Schema, _Place]] = []  # with their siblings
        self._has_intersection = False
        self._dropped: list[str] = []

    def rewrite(self, given: Any, place: _Place) -> Subschema:
        if given is False or (isinstance(given, dict) and given.get("not") in ({}, True)):
            return False
        if not isinstance(given, dict):
            if given is not True:
                self._drop({}, "schema", place, "a schema is an object or a boolean")
            return {}
        if place.depth > MAX_SCHEMA_DEPTH:
            self._drop({}, "$ref", place, f"it leads more than {MAX_SCHEMA_DEPTH} schemas deep")
            return {}
        place, first_dropped = replace(place, scope=place.scope.enter(given)), len(self._dropped)
        node = self._constraints(given, place)
        self._check_values(node, place)
        self._check_scalar_keywords(node, place)
        stays_open = not _MAY_ADD_PROPERTIES.isdisjoint(self._dropped[first_dropped:])
        self._rewrite_children(node, place)
        self._rewrite_object(node, place, stays_open)
        self._rewrite_applicators(node, place)
        return {"anyOf": [node, {"type": "null"}]} if given.get("nullable") is True else node

    def finish(self) -> None:
        """Checks each `oneOf`, and closes the objects. Both need every definition."""
        # In an intersection, each part would forbid the properties of the other.
        closed = [] if self._has_intersection else self._closable
        prover = DisjointnessProver(self.by_ref, set(map(id, closed)))
        for options, siblings, place in self._one_ofs if self._strict else ():
            if not prover.are_disjoint(options, siblings):
                self._drop({}, "oneOf", place, "a value may fit two of its options; use `anyOf`")
        for node in closed:
            node["additionalProperties"] = False

    def _drop(self, node: Schema, keyword: str, place: _Place, reason: str) -> None:
        """Leaves a keyword out, or refuses the schema if it is strict."""
        if self._strict:
            raise UnenforceableSchema(
                f"`{keyword}` at {place.pointer} cannot be enforced: {reason}"
            )
        node.pop(keyword, None)
        self._dropped.append(keyword)
        _log_dropped(keyword)

    def _constraints(self, given: Schema, place: _Place) -> Schema:
        """The keywords that constrain a value of the schema's type, and that llguidance has."""
        node = {key: value for key, value in given.items() if value is not None or key == "const"}
        declared = node.get("type", "null")
        names = declared if isinstance(declared, list) and declared else [declared]
        if not all(name in TYPES for name in names):
            self._drop(node, "type", place, f"it must be among {', '.join(TYPES)}")
        relevant = {keyword for name in declared_types(node) for keyword in KEYWORDS_BY_TYPE[name]}
        node = {
            key: value for key, value in node.items() if key in relevant or key in FOR_EVERY_TYPE
        }
        for keyword, value in list(node.items()):
            if not _has_valid_type(keyword, value):
                self._drop(node, keyword, place, "its value has the wrong type")
        if "unevaluatedProperties" in node and {"$ref", "if", *COMBINATORS}.isdisjoint(node):
            unevaluated = node.pop("unevaluatedProperties")
            node.setdefault("additionalProperties", unevaluated)
        for keyword in [keyword for keyword in node if keyword in UNSUPPORTED]:
            if _constrains_nothing(keyword, given):
                del node[keyword]
            else:
                self._drop(node, keyword, place, "grammars have no such rule")
        if uuid := _VERSIONED_UUID.fullmatch(str(node.get("format"))):
            node["format"] = "uuid"
            node.setdefault("pattern", f"^.{{14}}{uuid[1]}.{{4}}[89abAB]")
        if node.get("format") not in FORMATS:
            node.pop("format", None)
        return node

    def _check_values(self, node: Schema, place: _Place) -> None:
        """Drops an `enum` or `const` that nothing fits. llguidance is exact about a strict one."""
        values = listed_values(node)
        if self._strict or values is None:
            return
        if declared_types(node).isdisjoint(map(type_of, values)):
            self._drop(node, "const" if "const" in node else "enum", place, "no value fits")

    def _check_scalar_keywords(self, node: Schema, place: _Place) -> None:
        for kind, keywords in (
            ("string", KEYWORDS_BY_TYPE["string"]),
            ("integer" if node.get("type") == "integer" else "number", KEYWORDS_BY_TYPE["number"]),
            ("array", ("minItems", "maxItems")),
        ):
            accepted = {"type": kind}
            for keyword in (keyword for keyword in keywords if keyword in node):
                if isinstance(node[keyword], float) and keyword.endswith(("Length", "Items")):
                    node[keyword] = int(node[keyword])
                if self._compiles(accepted | {keyword: node[keyword]}, node, keyword, place):
                    accepted[keyword] = node[keyword]

    def _compiles(self, flat_schema: Schema, node: Schema, keyword: str, place: _Place) -> bool:
        """Tries a flat schema that stands for `keyword`, and drops the keyword if that fails."""
        patterns = [flat_schema.get("pattern"), *flat_schema.get("patternProperties", ())]
        if any(isinstance(each, str) and len(each) > MAX_PATTERN_LENGTH for each in patterns):
            self._drop(node, keyword, place, f"it has over {MAX_PATTERN_LENGTH} characters")
            return False
        problem = self._probe.problem(flat_schema)
        # llguidance is exact about these as well: it leaves out an optional property that nothing
        # fits, and refuses the schema for a required one.
        left_to_shard = problem is None or problem.startswith("Unsatisfiable")
        if problem == "" or (left_to_shard and self._strict):
            return True
        self._drop(node, keyword, place, problem or "it is too large to check")
        return False

    def _rewrite_children(self, node: Schema, place: _Place) -> None:
        """Rewrites the schemas of an array's items and of an object's properties."""
        for keyword, value in node.items():
            if keyword in ("properties", "patternProperties"):
                node[keyword] = {
                    name: self.rewrite(child, place.child(f"{keyword}/{name}"))
                    for name, child in value.items()
                }
            elif keyword in ("items", "prefixItems") and isinstance(value, list):
                node[keyword] = self._rewrite_each(value, keyword, place)
            elif keyword in ("items", "additionalItems", "additionalProperties", "propertyNames"):
                node[keyword] = value is True or self.rewrite(value, place.child(keyword))

    def _rewrite_each(
        self, schemas: list[Any], keyword: str, place: _Place, intersected: bool = False
    ) -> list[Subschema]:
        return [
            self.rewrite(child, place.child(f"{keyword}/{index}", intersected))
            for index, child in enumerate(schemas)
        ]

    def _rewrite_object(self, node: Schema, place: _Place, stays_open: bool) -> None:
        if "propertyNames" in node:
            self._rewrite_property_names(node, place)
        if patterns := node.get("patternProperties"):
            flat = {"type": "object", "patternProperties": dict.fromkeys(patterns, True)}
            if not self._compiles(flat, node, "patternProperties", place):
                node["additionalProperties"] = True  # or it would apply to the patterns' names
        properties, required = node.get("properties", {}), node.get("required", [])
        unlisted = [name for name in required if name not in properties]
        is_closed = node.get("additionalProperties") is False and "patternProperties" not in node
        if unlisted and is_closed and not self._strict:  # nothing would fit
            self._drop(node, "additionalProperties", place, "a required property is not listed")
        counted = [keyword for keyword in ("minProperties", "maxProperties") if keyword in node]
        shape: Schema = {
            "type": "object",
            "properties": dict.fromkeys(properties, True),
            "required": required,
            "additionalProperties": not is_closed,
        }
        for keyword in counted:
            if self._compiles(shape | {keyword: node[keyword]}, node, keyword, place):
                shape[keyword] = node[keyword]
        is_explicit = "additionalProperties" in node or "minProperties" in counted
        if properties and not (unlisted or is_explicit or stays_open):
            self._closable.append(node)

    def _rewrite_property_names(self, node: Schema, place: _Place) -> None:
        """Writes a list of names as `properties`, and a pattern as `patternProperties`."""
        names = node.pop("propertyNames")
        if isinstance(names, dict) and names.keys() == {"$ref"}:
            names = self.by_ref.get(names["$ref"], names)
        if names is True or names in ({}, {"type": "string"}):
            return
        listed = [] if names is False else listed_values(names)
        rules = set(names or ()) - {"type"}
        properties, value = node.get("properties", {}), node.get("additionalProperties", True)
        if "patternProperties" not in node and listed is not None and len(rules) <= 1:
            shared = self._define(value)  # not a copy for each of what may be thousands
            allowed = [name for name in listed if isinstance(name, str)]
            node["properties"] = {name: properties.get(name, shared) for name in allowed}
        elif "patternProperties" not in node and rules == {"pattern"} and not properties:
            node["patternProperties"] = {names["pattern"]: value}
        else:
            self._drop(node, "propertyNames", place, "only an `enum` or a `pattern` of names can")
            return
        node["additionalProperties"] = False

    def _define(self, schema: Subschema) -> Subschema:
        """A reference to a rewritten schema."""
        if isinstance(schema, bool):
            return schema
        ref = self._refs[id(schema)] = f"{DEFINITIONS}{len(self._refs)}"
        self.by_ref[ref] = schema
        return {"$ref": ref}

    def _rewrite_applicators(self, node: Schema, place: _Place) -> None:
        """Rewrites `$ref`, `allOf`, `anyOf` and `oneOf`, which apply to the value itself."""
        siblings = {key: value for key, value in node.items() if key not in ("$ref", *COMBINATORS)}
        applicators = [keyword for keyword in node if keyword not in siblings]
        has_parts = len(applicators) > 1 or len(node.get("allOf", ())) > 1
        if has_parts or (applicators and not _DESCRIBE_OBJECTS.isdisjoint(node)):
            self._has_intersection = True
        intersected = place.intersected or has_parts or bool(siblings)
        for keyword in applicators:
            if keyword == "$ref":
                self._rewrite_reference(node, place, intersected)
            elif node[keyword]:
                node[keyword] = self._rewrite_each(node[keyword], keyword, place, intersected)
            else:
                self._drop(node, keyword, place, "it is empty")
        if "oneOf" in node:
            self._one_ofs.append((node["oneOf"], siblings, place))
            if "anyOf" in node:
                node.setdefault("allOf", []).append({"anyOf": node.pop("anyOf")})
            # In its place, since the order of keywords decides the order of properties.
            for keyword in list(node):
                node["anyOf" if keyword == "oneOf" else keyword] = node.pop(keyword)

    def _rewrite_reference(self, node: Schema, place: _Place, intersected: bool) -> None:
        found = place.scope.lookup(node["$ref"])
        if found is None:
            self._drop(node, "$ref", place, "its target is not in the schema")
            return
        target, scope = found
        if (ref := self._refs.get(id(target))) is None:
            ref = self._refs[id(target)] = f"{DEFINITIONS}{len(self._refs)}"
            inside = _Place(scope, node["$ref"][-200:], place.depth + 1)
            self.by_ref[ref] = self.rewrite(target, inside)
        elif ref not in self.by_ref and intersected:  # still being rewritten, so it is recursive
            only_repeats_type = node.keys() == {"$ref", "type"} and not target.get("nullable")
            if place.intersected or not (only_repeats_type and node["type"] == target.get("type")):
                self._drop(node, "$ref", place, "it is recursive, and other keywords apply too")
                return
            del node["type"]
        node["$ref"] = ref


def _has_valid_type(keyword: str, value: object) -> bool:
    if keyword == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    return isinstance(value, _SHAPES.get(keyword, object))


def _constrains_nothing(keyword: str, schema: Schema) -> bool:
    """Whether an unsupported keyword has a value with which everything fits it."""
    value = schema[keyword]
    if keyword == "uniqueItems":
        return not value or schema.get("maxItems") in (0, 1)
    if keyword == "if":
        return "then" not in schema and "else" not in schema
    return keyword.startswith(("dependen", "unevaluated")) and value in ({}, True)


@cache
def _log_dropped(keyword: str) -> None:
    log.info("A schema that is not strict has `%s`, which is left to the model to follow", keyword)
