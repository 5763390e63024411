"""docs/troubleshooting.md has a row for each `Fault` code in the source, and for no other."""

import ast
import pickle
import re
from pathlib import Path

from tgi_py.errors import Fault, Faults, first_fault, rebuild_fault
from tgi_py.store.errors import S3Fault, S3Unreachable

ROOT = Path(__file__).parents[2]


def source_nodes():
    for path in (ROOT / "tgi_py").rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text("utf-8")))


def plain_codes(nodes):
    """The codes that are passed to `Fault(...)`."""
    calls = [n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") == "Fault"]
    parts = [part for call in calls for part in ast.walk(call.args[0])]
    return {part.value for part in parts if isinstance(part, ast.Constant)}


def typed_codes(nodes):
    """The codes of the `TypedFault` subclasses that are instantiated somewhere."""
    called = {getattr(node.func, "id", "") for node in nodes if isinstance(node, ast.Call)}
    return {
        line.value.value
        for node in nodes
        if isinstance(node, ast.ClassDef) and node.name in called
        for line in node.body
        if isinstance(line, ast.Assign) and ast.unparse(line).startswith("code = '")
        if "_" not in line.value.value  # such a code is OpenAI's, for a `RequestError`
    }


def test_every_code_has_one_row():
    page = (ROOT / "docs/troubleshooting.md").read_text("utf-8")
    rows = re.findall(r"^\| `([a-z0-9-]+)` \|", page, re.MULTILINE)
    nodes = list(source_nodes())
    plain, typed = plain_codes(nodes), typed_codes(nodes)
    assert set(rows) == plain | typed
    assert len(rows) == len(set(rows))
    assert not plain & typed, "raise the typed fault, or its handlers will miss this one"


def test_a_typed_fault_keeps_its_type_across_processes_and_in_a_group():
    fault = S3Unreachable("S3 is down", "wait")
    for copy in pickle.loads(pickle.dumps(fault)), rebuild_fault(*fault.args):
        assert type(copy) is S3Unreachable
        assert str(copy) == "S3 is down: wait. [s3-unreachable]"
    other = rebuild_fault("bad-json", "It is not JSON", "fix it")
    assert type(other) is Fault
    assert isinstance(first_fault(Faults([Faults([fault]), other])), S3Fault)
    assert first_fault(Faults([other, fault])) is other
