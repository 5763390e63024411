import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.fake_shard import Fake
from tests.support.server import Command, Server, free_port, is_alive, serve, wait_for
from tgi_py.cli.main import COMMANDS

SCRIPTS = Path(sys.executable).parent


def run(program, *words, **variables):
    return subprocess.run(
        [SCRIPTS / program, *words], capture_output=True, text=True, env=os.environ | variables
    )


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_heavy(command):
    done = run("tgi-py", command, "--help", PYTHONPROFILEIMPORTTIME="1")
    assert done.returncode == 0
    assert done.stdout.startswith(f"usage: tgi-py {command}")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"torch", "aiohttp", "huggingface_hub", "rich", "tokenizers", "numpy"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("tgi-py srve", "try serve"),
        ("tgi-py --model-id m", "as in `tgi-py serve`"),
        ("tgi-py convert only-one", "required: DST"),
        ("tgi-py convert org/name s3://bucket/out", "name a folder on this machine"),
        ("text-generation-launcher --quantise eetq", "try --quantize"),
        ("text-generation-launcher serve", "HF_MODEL_ID is not set"),
        ("lorax-launcher --source pbase", "hosted service"),
    ],
)
def test_a_wrong_command_line_is_one_sentence(line, said):
    done = run(*line.split())
    (sentence,) = done.stderr.splitlines()
    assert (done.returncode, said in sentence) == (2, True)


def test_a_fault_is_one_sentence_even_in_json():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = ("--hostname", "127.0.0.1", "--port", str(taken.getsockname()[1]))
        done = run("tgi-py", "serve", "--json-output", *address)
    event = json.loads(done.stderr)
    assert (done.returncode, event["level"]) == (1, "ERROR")
    assert event["message"].endswith("[port-taken]")


def test_the_log_ends_with_a_curl_line_that_works(smollm):
    flags = ("--env", "--max-waiting-tokens", 5, "--cuda-graphs", 0)
    with serve(smollm, *flags, fake=Fake(max_length=64)) as server:
        log = wait_for(lambda: "curl" in server.log and server.log)
        *_, connected, address, last = log.splitlines()
        assert connected.endswith(" Connected")
        assert server.url in address
        assert "--max-waiting-tokens has no effect" in log
        assert "--cuda-graphs has no effect" in log
        assert "Libraries: torch" in log
        answer = subprocess.check_output(last[last.index("curl") :], shell=True, text=True)
    assert answer.rstrip().endswith("[DONE]")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_during_the_load_leaves_nothing_behind(smollm, tmp_path, number, status):
    stuck = Fake(load_signal=signal.SIGSTOP)
    with Server(smollm, fake=stuck, env={"TMPDIR": tmp_path}) as server:
        (shard,) = wait_for(
            lambda: [each for each in server.shards() if each.status() == "stopped"]
        )
        server.process.send_signal(number)
        assert server.wait() == status
    assert "Traceback" not in server.log
    assert not is_alive(shard)
    assert not list(tmp_path.iterdir())


def test_sagemaker_starts_lorax_launcher_by_variables(smollm):
    port = free_port()
    variables = {"HF_MODEL_ID": smollm, "SAGEMAKER_BIND_TO_PORT": port, "PORT": 80}
    # Command puts the interpreter after the prefix: the shell drops it.
    prefix = ("sh", "-c", f"exec {SCRIPTS / 'lorax-launcher'} serve")
    with Command(env=variables | {"HOSTNAME": "127.0.0.1"}, prefix=prefix) as command:
        wait_for(lambda: "Connected" in command.log or command.process.poll() is not None)
        metrics = subprocess.check_output(["curl", "-s", f"http://127.0.0.1:{port}/metrics"])
    assert b"\nlorax_queue_length 0\n" in metrics
    assert "for at most 20 s" in command.log  # the drain, which SageMaker cuts off at 30 s
