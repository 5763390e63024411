"""From claiming the port to the last event."""

import errno
import json
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.front.api.scripts import ask
from tests.support.fake_shard import Fake
from tests.support.server import serve, wait_for
from tgi_py.errors import Fault
from tgi_py.front.api.listen import bind
from tgi_py.settings import Settings


def test_a_port_is_held_but_closed_while_the_model_loads():
    with bind(Settings(hostname="127.0.0.1", port=0)).http as held, socket.socket() as client:
        assert client.connect_ex(held.getsockname()) == errno.ECONNREFUSED
        port = held.getsockname()[1]
        with pytest.raises(Fault, match=f"Port {port} on 127.0.0.1 is taken.*--port"):
            bind(Settings(hostname="127.0.0.1", port=port))


def test_the_log_ends_with_a_curl_line_that_works(guarded):
    [line] = [line for line in guarded.log.splitlines() if "curl -N" in line]
    assert guarded.log.index("Connected") < guarded.log.index(line)
    assert f"{guarded.url}/v1/chat/completions" in line
    body = json.loads(line.split("'")[-2]) | {"max_tokens": 1}
    assert list(guarded.stream("/v1/chat/completions", body, guarded.key))[-1] == "[DONE]"


def test_streams_cut_by_a_shutdown_end_with_an_error(smollm):
    with serve(smollm, fake=Fake(step_seconds=0.05)) as server:
        native = server.stream("/generate_stream", {"inputs": "Hi"})
        chat = server.stream("/v1/chat/completions", {"messages": ask("hi"), "stream": True})
        next(native), next(chat)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.get("/health").status == 503)
        assert server.get("/live").status == 200
        assert server.post("/generate", {"inputs": "Hi"}).status == 503
        assert "token" in next(native)

        server.process.send_signal(signal.SIGINT)  # the second signal does not wait
        assert list(native)[-1]["error_type"] == "healthcheck"
        *_, error, done = chat
        assert (error["error"]["http_status_code"], done) == (503, "[DONE]")
        assert server.wait() == 0
        assert "Traceback" not in server.log


def test_the_variables_of_vertex_and_lorax(smollm, fake):
    records = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            records.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.handle_request, daemon=True).start()
        route = "/v1/models/m/versions/1"  # OpenAI's route for a model matches it too
        env = {"AIP_PREDICT_ROUTE": f"{route}:predict", "AIP_HEALTH_ROUTE": route}
        env["REQUEST_LOGGER_URL"] = f"http://127.0.0.1:{receiver.server_port}"
        with serve(smollm, fake=fake, env=env) as server:
            assert server.get(route).status == 200
            instance = {"inputs": "Say partial", "parameters": {"api_token": "private"}}
            reply = server.post(f"{route}:predict", {"instances": [instance]})
            assert reply.json == {"predictions": ["ABCDE"]}
            wait_for(lambda: records)
    assert records == [
        {"input": "Say partial", "output": "ABCDE", "tokens": 6, "model_id": str(smollm)}
    ]
