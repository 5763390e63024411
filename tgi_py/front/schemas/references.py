"""Resolves a schema's `$ref`s. Nothing is ever fetched."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from tgi_py.front.schemas.keywords import Schema

if TYPE_CHECKING:
    from referencing._core import Resolver

# `referencing` assumes a valid schema, and raises these on others.
_MALFORMED = (AttributeError, TypeError, ValueError)
_MAX_FALLBACKS = 4


@dataclass(frozen=True, slots=True)
class Scope:
    """What a `$ref` means at one place in a schema.

    Callers often paste a whole schema into another, which leaves its `#/$defs/...` pointing at
    nothing. So a reference that the standard cannot resolve is tried on each enclosing schema that
    has definitions.
    """

    specification: Specification[Any]
    resolver: "Resolver[Any]"
    fallbacks: tuple["Resolver[Any]", ...] = ()

    @classmethod
    def of(cls, root: Schema) -> Self:
        specification = specification_with(str(root.get("$schema")), default=DRAFT202012)
        try:
            resource = specification.create_resource(root)
            registry = Registry().with_resource("", resource).crawl()
        except _MALFORMED:
            return cls(specification, _pointers_into(root))
        return cls(specification, registry.resolver())

    def enter(self, schema: Schema) -> Self:
        """The scope inside a subschema, which may have an `$id` or definitions of its own."""
        scope = self
        if "$defs" in schema or "definitions" in schema:
            fallbacks = (_pointers_into(schema), *self.fallbacks)
            scope = replace(scope, fallbacks=fallbacks[:_MAX_FALLBACKS])
        if "$id" in schema or "id" in schema:
            with suppress(*_MALFORMED):
                resource = self.specification.create_resource(schema)
                scope = replace(scope, resolver=self.resolver.in_subresource(resource))
        return scope

    def lookup(self, reference: str) -> tuple[Any, Self] | None:
        """The target and its scope, or None if the schema does not contain it."""
        for resolver in (self.resolver, *self.fallbacks):
            with suppress(Unresolvable, *_MALFORMED):
                resolved = resolver.lookup(reference)
                return resolved.contents, replace(self, resolver=resolved.resolver)
        return None


def _pointers_into(root: Schema) -> "Resolver[Any]":
    """A resolver of JSON pointers alone, which ignores `$id` and anchors."""
    return Registry().resolver_with_root(Specification.OPAQUE.create_resource(root))
