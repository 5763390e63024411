"""docs/troubleshooting.md has a row for each `Fault` code in the source, and for no other."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def raised_codes():
    for path in (ROOT / "tgi_py").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Fault":
                constants = (
                    each for each in ast.walk(node.args[0]) if isinstance(each, ast.Constant)
                )
                yield from (constant.value for constant in constants)


def test_every_code_has_one_row():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    rows = re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)
    assert set(rows) == set(raised_codes())
    assert len(rows) == len(set(rows))
