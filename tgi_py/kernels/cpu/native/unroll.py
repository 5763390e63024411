"""Unrolls the loops that a kernel marks with `unrolled`, before numba sees them."""

import ast
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any


class _Unroller(ast.NodeTransformer):
    """Replaces each marked loop by a copy of its body for every index."""

    def __init__(self, names: dict[str, Any]) -> None:
        self._names = names

    def visit_For(self, loop: ast.For) -> ast.For | list[ast.stmt]:
        self.generic_visit(loop)
        if not ast.unparse(loop.iter).startswith("unrolled("):
            return loop
        indices = eval(ast.unparse(loop.iter), self._names)
        return [
            statement
            for index in indices
            for statement in (ast.Assign([loop.target], ast.Constant(index)), *loop.body)
        ]


def expand(source: Callable[..., Any], names: dict[str, Any]) -> FunctionType:
    """A copy of the function with its loops unrolled, and with `names` as its globals."""
    code = source.__code__
    if "unrolled" in code.co_names:
        tree = _Unroller(names).visit(ast.parse(inspect.getsource(source)))
        module = compile(ast.fix_missing_locations(tree), code.co_filename, "exec")
        (code,) = (
            constant
            for constant in module.co_consts
            if isinstance(constant, CodeType) and constant.co_name == code.co_name
        )
    return FunctionType(code, names)
