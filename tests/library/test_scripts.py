"""The library in a script of its own, with no main guard."""

import os
import pty
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests.support.fake_shard import VARIABLE
from tests.support.server import PATIENCE, ROOT, is_alive, wait_for

PREAMBLE = """
import sys
from tgi_py import LLM
from tgi_py.front.shards import process
process.SHARD_MODULE = "tests.support.fake_shard"
MODEL = sys.argv[1]
LONG = dict(max_tokens=4000, ignore_eos=True)
"""


@pytest.fixture
def script(smollm, tmp_path):
    started = []

    def start(code, fake='{"step_seconds": 0.01}', stderr=subprocess.PIPE):
        (tmp_path / "job.py").write_text(PREAMBLE + textwrap.dedent(code))
        env = os.environ | {"PYTHONPATH": str(ROOT), VARIABLE: fake, "TERM": "xterm"}
        command = [sys.executable, "-u", tmp_path / "job.py", smollm]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
        started.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def shards_of(process):
    return wait_for(psutil.Process(process.pid).children)


def test_a_script_that_never_closes_exits_quietly_and_leaves_no_shard(script):
    job = script("llm = LLM(MODEL); print(len(llm.generate('a', max_tokens=2))); input()")
    assert job.stdout.readline() == "1\n"
    shards = shards_of(job)
    assert (job.communicate("\n"), job.returncode) == (("", ""), 0)
    assert not any(map(is_alive, shards))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("loaded", [False, True])
def test_a_signal_leaves_no_shard(script, number, loaded):
    job = script("llm = LLM(MODEL); print('loaded'); llm.generate([[5]] * 300, **LONG)")
    shards = shards_of(job)
    if loaded:
        job.stdout.readline()
    job.send_signal(number)
    _, errors = job.communicate(timeout=PATIENCE)
    assert job.returncode == -number
    assert errors.count("Traceback") == (number == signal.SIGINT), errors
    wait_for(lambda: not any(map(is_alive, shards)))


def test_after_ctrl_c_the_model_is_still_loaded_and_idle(script):
    job = script("""
        llm = LLM(MODEL, max_concurrent_requests=2)
        try:
            for _ in llm.stream([5], max_tokens=1):
                print("loaded")
            llm.generate([[5]] * 300, **LONG)
        except KeyboardInterrupt:
            print(llm.generate([5], max_tokens=3)[0].usage.completion_tokens)
    """)
    job.stdout.readline()
    job.send_signal(signal.SIGINT)
    assert job.communicate(timeout=PATIENCE) == ("3\n", "")


def test_a_forked_child_is_told_why_it_cannot_generate(script):
    job = script("""
        import os
        llm = LLM(MODEL)
        if os.fork() == 0:
            try:
                llm.generate("a")
            except Exception as error:
                print(error.code)
            sys.exit()
        os.wait()
        print(len(llm.generate("a", max_tokens=1)))
    """)
    assert job.communicate(timeout=PATIENCE)[0] == "llm-forked\n1\n"


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_gets_a_progress_bar(script, progress):
    reader, terminal = pty.openpty()
    job = script(
        f"LLM(MODEL).generate([[5]] * 7, max_tokens=2, progress={progress})", stderr=terminal
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(reader, 4096):
            shown += data
    os.close(reader)
    assert job.wait() == 0 and (b"7/7" in shown) == progress


def test_importing_the_package_imports_nothing_heavy():
    code = "import sys; old = set(sys.modules); import tgi_py; print(*set(sys.modules) - old)"
    new = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {name.partition(".")[0] for name in new} - sys.stdlib_module_names == {"tgi_py"}
    assert [name for name in new if name.startswith("tgi_py.")] == []
