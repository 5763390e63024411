import subprocess
import sys

from tests.support.server import serve


def test_schemathesis_finds_no_server_error(smollm, tmp_path):
    # A short context ends every generation quickly; no request may load an adapter.
    with serve(smollm, "--max-total-tokens", 48) as server:
        checks = "not_a_server_error,content_type_conformance"
        command = [
            *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()"),
            *("run", f"{server.url}/api-doc/openapi.json", "--checks", checks),
            *("--phases", "examples,fuzzing", "--max-examples", "12", "--seed", "1"),
            *("--request-timeout", "120", "--suppress-health-check", "all"),
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert server.metrics()["tgi_request_success"] > 5
        assert "Traceback" not in server.log
