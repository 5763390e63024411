"""Writes out the loops that a kernel marks with `unrolled`, before numba sees them."""

import ast
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any


class _Unroller(ast.NodeTransformer):
    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def visit_For(self, loop: ast.For) -> ast.For | list[ast.stmt]:
        self.generic_visit(loop)
        if not ast.unparse(loop.iter).startswith("unrolled("):
            return loop
        turns = eval(ast.unparse(loop.iter), self._names)
        return [
            statement
            for turn in turns
            for statement in (ast.Assign([loop.target], ast.Constant(turn)), *loop.body)
        ]


def expand(source: Callable[..., Any], names: dict[str, Any]) -> FunctionType:
    """A copy of the function, with `names` as its globals."""
    code = source.__code__
    if "unrolled" in code.co_names:
        tree = _Unroller(names).visit(ast.parse(inspect.getsource(source)))
        module = compile(ast.fix_missing_locations(tree), code.co_filename, "exec")
        (code,) = (
            each
            for each in module.co_consts
            if isinstance(each, CodeType) and each.co_name == code.co_name
        )
    return FunctionType(code, names)
