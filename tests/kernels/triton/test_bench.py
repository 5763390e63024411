"""The GPU benchmark's packing and command line, checked without a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

from bench.gpu import __main__ as benchmark
from bench.gpu import pack
from bench.gpu.pack import missing, read_listing


def test_packing_leaves_out_what_the_host_has():
    requirements = [
        "grpclib>=0.4",
        "torch",
        "msgspec>=0.19",
        "jinja2>=3.1",
        "rich; python_version<'3'",
    ]
    versions = missing(
        requirements, read_listing("msgspec==0.1\nJinja2==3.1.6\nmultidict\n"), "3.12"
    )
    assert versions.keys() == {"grpclib", "h2", "hpack", "hyperframe", "msgspec"}


def test_a_freeze_may_hold_comments_paths_and_editables():
    text = "# by pip\n-e /src/thing\nPyYAML @ file:///wheels/pyyaml.whl\ntorch==2.11.0+cu130\n"
    assert read_listing(text) == {"pyyaml": "", "torch": "2.11.0+cu130"}


@pytest.mark.parametrize(
    ("program", "flag", "message"),
    [
        (pack, "--have", "--have cannot be read"),
        (pack, "--python", "is not a version"),
        (benchmark, "--scratch", "is not a folder"),
    ],
)
def test_a_bad_flag_gets_a_sentence(monkeypatch, capsys, tmp_path, program, flag, message):
    monkeypatch.setattr(sys, "argv", ["", flag, str(tmp_path / "absent")])
    with pytest.raises(SystemExit):
        program.main()
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("options", "rows"), [([], 12), (["--only", "tiles"], 5)])
def test_the_gpu_benchmark_runs_at_toy_size(options, rows):
    command = [sys.executable, "-m", "bench.gpu", "--toy", *options]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert sum(line.startswith("|") for line in output.splitlines()) == 2 + rows
