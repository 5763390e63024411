"""The grammar of one tool's arguments, in each notation's syntax.

llguidance compiles a schema only to JSON, and with the properties in the schema's order. So objects
and arrays are written out here, with their keys in any order, and `%json` gets the rest.
"""

import json
import re
from collections.abc import Callable, Iterator

from tgi_py.front.chat.lark import ANY_TEXT, LarkBuilder
from tgi_py.front.chat.markers import SPACE, closing_trigger, escape, one_of, pattern
from tgi_py.front.chat.notation import KeyedArguments, Literals
from tgi_py.front.chat.values import SCALARS, definition, raw_string_patterns, value_types
from tgi_py.front.schemas import Schema
from tgi_py.front.schemas.keywords import KEYWORDS_BY_TYPE, TYPES, Subschema, listed_values
from tgi_py.front.schemas.rewrite import DEFINITIONS

FREE_KEY = r"[A-Za-z0-9_.$@-]+"  # the name of an argument that the schema does not list
_FREE_BARE_KEY = r"[^\x00-\x20:,{}\[\]][^\x00-\x1f:,{}\[\]]*"
_FREE_QUOTED_KEY = r"[^\x00-\x1f\x22\x27\x5c]*"
# llguidance's own string has no `\u` escapes for printable characters, which some models write.
_DOUBLE_QUOTED = (
    r'/"(?:[^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2})'
    r'|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))*"/'
)
_SINGLE_QUOTED = r"/'(?:[^'\\]|\\[^xu]|\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4})*'/"
# A rule's parameter has 64 bits: one for each key that has been written, and one for all others.
_MAX_KEYS = 63
_MAX_ALTERNATIVES = 256  # of one value, through nested `anyOf`s
# With no whitespace of their own to skip, `%json` rules share the outer grammar's lexer.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLAIN_KEYWORDS = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items", "minItems", "maxItems"},
}
_REFERENCE = re.compile(f'"{re.escape(DEFINITIONS)}([^"]*)"')

# Gives the expression for a key and its value, from a terminal for the key. None if nothing fits.
Member = Callable[[str, Subschema], str | None]


class ArgumentRules:
    """Adds the rules for one tool's arguments to a grammar.

    `start` is their expression, and `unenforced` has the keywords that this syntax cannot enforce.
    """

    def __init__(
        self, lark: LarkBuilder, syntax: KeyedArguments | None, schema: Schema, strict: bool
    ) -> None:
        self._lark = lark
        self._root = schema
        self._strict = strict
        self._literals = syntax.literals if syntax else Literals.JSON
        self._quote = lark.controls.mask(syntax.string_close) if syntax else ""
        self._rules: dict[str, str] = {}  # by the schema's text
        self.unenforced: list[str] = []
        root = {key: value for key, value in schema.items() if key != "$defs"}
        if syntax:
            self.start = self._keyed(syntax, self._simplified(root, "object"))
        else:
            self.start = self._literal(root) or self._delegate(root)

    def _keyed(self, syntax: KeyedArguments, schema: Schema) -> str:
        lark, mask = self._lark, self._lark.controls.mask

        def marker(text: str, exact_end: bool = False) -> str:
            return lark.marker(mask(text), exact_end=exact_end)

        def member(key: str, value: Subschema) -> str | None:
            options = self._alternatives(value) if syntax.string_open else []
            strings = [option for option in options if option["type"] == "string"]
            others = [option for option in options if option["type"] != "string"]
            bodies = []
            if strings:
                # With one opener for all types, the parser tells them apart by their text.
                rivals = others if syntax.string_open == syntax.value_open else []
                raw = self._raw_string(strings, mask(syntax.string_close), rivals)
                bodies.append(f"{marker(syntax.string_open, True)} {raw}")
                if rivals:
                    is_free = self._is_free(strings, rivals)
                    others = [each for each in others if not (is_free or each["type"] in SCALARS)]
                value = {"anyOf": others} if others else False
            if literal := self._literal(value):
                opener, closer = marker(syntax.value_open, True), marker(syntax.value_close)
                bodies.append(f"{opener} {literal} {closer}")
            return f"{marker(syntax.key_open)} {key} ({' | '.join(bodies)})" if bodies else None

        return self._members(schema, member, marker(syntax.separator), FREE_KEY, escape)

    def _members(
        self,
        schema: Schema,
        member: Member,
        separator: str,
        free_key: str,
        spell: Callable[[str], str],
    ) -> str:
        """An object's members in any order: each at most once, and the required ones for sure."""
        lark = self._lark
        others = schema.get("additionalProperties", True)
        required = dict.fromkeys(schema.get("required", ()))
        properties = dict.fromkeys(required, others) | schema.get("properties", {})
        if len(required) > _MAX_KEYS:
            self.unenforced.append("required")
        name, gap = lark.new_name(), lark.new_name()
        num_required = min(len(required), _MAX_KEYS)
        options = [f'"" %if is_ones([0:{num_required}])' if required else '""']
        for index, (key, value) in enumerate(properties.items()):
            if body := member(f"/{spell(key)}/", value):
                bit = min(index, _MAX_KEYS)
                once = f" %if bit_clear({bit})" if index < _MAX_KEYS else ""
                options.append(f"{gap}::_ {lark.rule(body)} {name}::set_bit({bit}){once}")
        if others is not False:
            listed = f" & ~/{one_of(map(spell, properties))}/" if properties else ""
            if body := member(lark.terminal(f"/{free_key}/{listed}"), others):
                options.append(f"{gap}::_ {lark.rule(body)} {name}::set_bit({_MAX_KEYS})")
        if len(options) == 1:
            return '""'
        after_first = separator or '""'
        lark.define(
            f"{gap}::_", f'"" %if is_zeros([0:64]) | {after_first} %if not(is_zeros([0:64]))'
        )
        lark.define(f"{name}::_", "\n | ".join(options))
        return f"{name}::0x0"

    def _literal(self, schema: Subschema) -> str | None:
        """The rule for a value that is not a raw string. None if no value fits."""
        if not value_types(schema, self._root):
            return None
        schema = schema if isinstance(schema, dict) else {}
        key = json.dumps(schema)
        if key not in self._rules:
            name = self._rules[key] = self._lark.new_name()  # first, since a schema may recurse
            self._lark.define(name, self._literal_body(schema))
        return self._rules[key]

    def _literal_body(self, schema: Schema) -> str:
        if self._literals is Literals.BARE:
            return " | ".join(map(self._typed, self._alternatives(schema)))
        num_unenforced = len(self.unenforced)
        options = self._alternatives(schema)
        is_exact = len(self.unenforced) == num_unenforced
        del self.unenforced[num_unenforced:]
        types = [option["type"] for option in options]
        # The lexer cannot follow an object of ours and one of llguidance's at the same time.
        is_ambiguous = any(types.count(kind) > 1 for kind in _PLAIN_KEYWORDS)
        if not is_exact or is_ambiguous:
            return self._delegate(schema)
        return " | ".join(map(self._typed, options))

    def _typed(self, schema: Schema) -> str:
        """The expression for a schema that has one type."""
        kind, literals, values = schema["type"], self._literals, listed_values(schema)
        if kind in _PLAIN_KEYWORDS:
            is_plain = schema.keys() <= _PLAIN_KEYWORDS[kind] and not isinstance(
                schema.get("items"), list
            )
            is_small = len(schema.get("properties", ())) <= _MAX_KEYS
            if literals is not Literals.BARE and not (is_plain and is_small):
                return self._delegate(schema)
            schema = self._simplified(schema, kind)
            return self._object(schema) if kind == "object" else self._array(schema)
        if kind == "string" and literals is Literals.BARE:
            return f"{self._lark.marker(self._quote)} {self._raw_string([schema], self._quote, [])}"
        spellings = [_DOUBLE_QUOTED if schema == {"type": "string"} else self._delegate(schema)]
        if literals is Literals.PYTHON:
            values = {"null": [None], "boolean": values or [True, False]}.get(kind, values)
            if values and schema.keys() <= {"type", "enum", "const"}:
                reprs = [text for text in map(repr, values) if text[0] in "'TFN"]
                spellings += [f"/{one_of(map(escape, reprs))}/"] if reprs else []
            elif schema == {"type": "string"}:
                spellings.append(_SINGLE_QUOTED)
        return " | ".join(spellings)

    def _object(self, schema: Schema) -> str:
        is_bare = self._literals is Literals.BARE
        quotes = ['"', "'"] if self._literals is Literals.PYTHON else ['"']

        def spell(key: str) -> str:
            if is_bare:
                return escape(key)
            in_python = [repr(key)] if "'" in quotes and repr(key)[0] == "'" else []
            return one_of(map(escape, [json.dumps(key, ensure_ascii=False), *in_python]))

        def member(key: str, value: Subschema) -> str | None:
            literal = self._literal(value)
            return literal and f"/{SPACE}/ {key} /: ?/ {literal}"

        quoted = one_of(f"{quote}{_FREE_QUOTED_KEY}{quote}" for quote in quotes)
        members = self._members(schema, member, '","', _FREE_BARE_KEY if is_bare else quoted, spell)
        return f'"{{" {members} /{SPACE}/ "}}"'

    def _array(self, schema: Schema) -> str:
        item = self._literal(schema.get("items", True))
        fewest, most = schema.get("minItems", 0), schema.get("maxItems")
        if not item or most == 0:
            return '"[" "]"'
        item = f"/{SPACE}/ {item}"
        count = f"{{{max(fewest - 1, 0)},{most - 1 if most else ''}}}"
        items = item if most == 1 else f'{item} ("," {item}){count}'
        return f'"[" ({items}){"" if fewest else "?"} /{SPACE}/ "]"'

    def _raw_string(self, strings: list[Schema], closer: str, rivals: list[Schema]) -> str:
        """A raw string and its closer. `rivals` are the other types that may be written there."""
        lark, trigger = self._lark, closing_trigger(closer)
        rest = lark.marker(trigger.rest)
        if self._is_free(strings, rivals):
            return f"{lark.until(trigger, special=False)} {rest}"
        texts = []
        for schema in strings:
            if (patterns := raw_string_patterns(schema)) is None:
                self.unenforced.append("pattern")
                patterns = raw_string_patterns({k: v for k, v in schema.items() if k != "pattern"})
            texts.append(" & ".join(f"/{each}/" for each in patterns or ["(?s:.*)"]))
        text = f"({' | '.join(texts)})"
        for schema in rivals:
            if bracket := {"array": r"\[", "object": r"\{"}.get(schema["type"]):
                text = f"({text} & ~/{bracket}(?s:.*)/)"
        for schema in rivals:
            if schema["type"] in SCALARS:
                self.unenforced += sorted(schema.keys() - {"type"})
                text = f"({text} | /{SCALARS[schema['type']]}/)"
        lead = f"/{escape(trigger.lead)}/" if trigger.lead else ""
        if trigger.is_token:
            return f"{lark.terminal(f'{text} {lead}')} {lark.marker(trigger.core)} {rest}"
        core = f"/{pattern(trigger.core)}/"
        return (
            f"{lark.terminal(f'({text} & ~({ANY_TEXT} {core} {ANY_TEXT})) {lead} {core}')} {rest}"
        )

    def _is_free(self, strings: list[Schema], rivals: list[Schema]) -> bool:
        """Whether any text will do. Under `strict`, none may be taken for a rival that it fails."""
        is_safe = all(schema.keys() == {"type"} for schema in rivals) or not self._strict
        return {"type": "string"} in strings and is_safe

    def _alternatives(self, schema: Subschema) -> list[Schema]:
        """The schema as a choice of schemas, each with one type and only that type's keywords."""
        options = []
        for option in self._options(schema, frozenset()):
            types = value_types(option, self._root)
            for kind in (kind for kind in TYPES if kind in types):
                if kind == "integer" and "number" in types:
                    continue
                keywords = KEYWORDS_BY_TYPE["number" if kind == "integer" else kind]
                kept = {k: v for k, v in option.items() if k in (*keywords, "enum", "const")}
                options.append({"type": kind} | kept)
            if len(options) > _MAX_ALTERNATIVES:
                self.unenforced.append("anyOf")
                return self._alternatives({"type": sorted(value_types(schema, self._root))})
        return options

    def _options(self, schema: Subschema, seen: frozenset[str]) -> Iterator[Schema]:
        """The schema as a choice of schemas without `$ref`, `allOf` and `anyOf`."""
        if isinstance(schema, bool):
            yield from [{}] if schema else []
            return
        applicator = next((key for key in ("$ref", "allOf", "anyOf") if key in schema), None)
        if not applicator:
            yield schema
            return
        rest = {key: value for key, value in schema.items() if key != applicator}
        given = schema[applicator]
        if applicator == "$ref":
            parts = [] if given in seen else [definition(self._root, given)]
            seen |= {given}
        elif applicator == "allOf":
            parts, rest = given[:1], rest | ({"allOf": given[1:]} if given[1:] else {})
        else:
            parts = given
        for part in parts:
            for option in self._options(part, seen):
                for other in self._options(rest, seen):
                    yield self._merged(option, other, applicator)

    def _merged(self, one: Schema, other: Schema, applicator: str) -> Schema:
        """Two schemas as one. It is exact unless both describe an object, or share a keyword."""
        merged = one | other
        if "type" in one and "type" in other:
            types = value_types({"type": one["type"]}, {}) & value_types(
                {"type": other["type"]}, {}
            )
            merged["type"] = sorted(types)
        clashes = any(one[key] != other[key] for key in one.keys() & other.keys() - {"type"})
        described = [
            any(each.get(key) not in (None, {}, []) for key in KEYWORDS_BY_TYPE["object"])
            for each in (one, other)
        ]
        if "properties" in merged:
            merged["properties"] = other.get("properties", {}) | one.get("properties", {})
        if all(described):
            merged["required"] = [*one.get("required", ()), *other.get("required", ())]
        if clashes or all(described):
            self.unenforced.append(applicator)
        return merged

    def _simplified(self, schema: Schema, kind: str) -> Schema:
        """The plain object or array that is closest to the schema, and allows all that it does."""
        options = [option for option in self._alternatives(schema) if option["type"] == kind]
        if len(options) != 1:
            self.unenforced.append("anyOf")
            properties: dict[str, Schema] = {}
            for option in options:
                for key, value in option.get("properties", {}).items():
                    properties.setdefault(key, {"anyOf": []})["anyOf"].append(value)
            return {"properties": properties, "additionalProperties": not properties}
        [schema] = options
        plain = {key: value for key, value in schema.items() if key in _PLAIN_KEYWORDS[kind]}
        self.unenforced += [key for key in schema if key not in plain]
        if "patternProperties" in schema:
            plain["additionalProperties"] = True
        if "prefixItems" in schema or isinstance(schema.get("items"), list):
            self.unenforced.append("items")
            plain["items"] = True
        return plain

    def _delegate(self, schema: Schema) -> str:
        """A `%json` rule, with the definitions that the schema needs."""
        definitions: Schema = {}
        pending = _REFERENCE.findall(json.dumps(schema))
        while pending:
            if (key := pending.pop()) not in definitions and key in self._root.get("$defs", ()):
                definitions[key] = self._root["$defs"][key]
                pending += _REFERENCE.findall(json.dumps(definitions[key]))
        extra = {"x-guidance": _JSON_OPTIONS} | ({"$defs": definitions} if definitions else {})
        return self._lark.rule(f"%json {json.dumps(schema | extra)}")
