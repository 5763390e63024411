"""Turns a caller's JSON Schema into one that llguidance, the grammar engine, accepts."""

from tgi_py.front.schemas.keywords import Schema
from tgi_py.front.schemas.rewrite import UnenforceableSchema, enforceable_schema
from tgi_py.front.schemas.tools import tool_schema

__all__ = ["Schema", "UnenforceableSchema", "enforceable_schema", "tool_schema"]
