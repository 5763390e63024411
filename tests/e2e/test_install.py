"""The package serves from outside the checkout, however it was installed."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.lowest import lowest_pins
from tests.support.server import ROOT, serve

# The dependencies are this environment's; only the package itself is installed anew.
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation"]


def wheel(scratch):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", scratch, ROOT], check=True)
    return next(scratch.glob("*.whl"))


def git_url(scratch):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    return f"git+file://{ROOT}"


def test_no_dependency_may_move_to_an_untested_major_version():
    """The test tools hold some back, so a plain install could otherwise get what no test saw."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    unbounded = [requirement for requirement in requirements if "<" not in requirement]
    assert [name.split(">")[0] for name in unbounded] == ["certifi", "regex"]  # numbered by date


def test_every_dependency_has_a_lower_bound_for_make_test_lowest():
    names = {pin.partition("==")[0] for pin in lowest_pins()}
    assert {"llguidance", "tokenizers", "triton", "transformers"} <= names


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_serves(source, tiny_llama, tmp_path, monkeypatch):
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, source(tmp_path)], check=True)
    commands = {path.name for path in (site / "bin").iterdir()}
    assert commands == {"tgi-py", "text-generation-launcher", "lorax-launcher"}

    monkeypatch.chdir(tmp_path)
    where = [sys.executable, "-c", "import tgi_py; print(tgi_py.__file__)"]
    location = subprocess.check_output(where, env={"PYTHONPATH": str(site)}, text=True)
    assert Path(location.strip()).is_relative_to(site)
    with serve(tiny_llama, env={"PYTHONPATH": site}) as server:
        body = {"inputs": "Hello", "parameters": {"max_new_tokens": 3, "details": True}}
        assert server.post("/generate", body).json["details"]["generated_tokens"] == 3
        assert "<html" in server.get("/docs").text
        page = ROOT / "tgi_py/front/api/page"
        for file in filter(lambda path: path.suffix in (".js", ".css", ".svg"), page.rglob("*")):
            assert server.get(f"/page/{file.name}").text == file.read_text()
        assert server.get("/page/swagger-ui-bundle.js").status == 200
    assert (site / page.relative_to(ROOT) / "vendor/LICENSES.txt").exists()
