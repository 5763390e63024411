"""Adapters on each dialect, and LoRAX's mode."""

import pytest

from tests.front.api.scripts import ask

ADMIN = {"Authorization": "Bearer admin-secret"}
PROMPT = "The capital of France is"


def generate(server, **parameters):
    asked = {"max_new_tokens": 2, "details": True, **parameters}
    return server.post("/generate", {"inputs": PROMPT, "parameters": asked})


def score(server, **parameters):
    reply = generate(server, **parameters)
    assert reply.status == 200, reply.text
    return reply.json["details"]["tokens"][0]["logprob"]


def complete(server, **fields):
    asked = {"prompt": PROMPT, "max_tokens": 1, "logprobs": 0, "temperature": 0, **fields}
    return server.post("/v1/completions", asked)


def openai_score(server, **fields):
    return complete(server, **fields).json["choices"][0]["logprobs"]["token_logprobs"][0]


def test_an_adapter_by_id_or_by_model(real, smollm):
    base, adapted = score(real, adapter_id=""), score(real, adapter_id="first")
    assert abs(base - adapted) > 0.05
    assert openai_score(real, model="first") == pytest.approx(adapted, abs=1e-4)
    for name in ("tgi", "dummy", "", str(smollm), "gpt-4o"):
        assert openai_score(real, model=name) == pytest.approx(base, abs=1e-4)
    chat = {"messages": ask("hi"), "model": "first", "max_tokens": 1, "stream": True}
    assert real.post("/v1/chat/completions", chat).headers["x-adapter-id"] == "first"
    unknown = generate(real, adapter_id="absent")
    assert (unknown.status, "absent" in unknown.json["error"]) == (424, True)


def test_the_admin_loads_and_unloads(real, guarded, adapters):
    asked = {"id": "team/naïve\nname", "location": str(adapters / "second"), "source": "local"}
    path = "/adapters/team/na%C3%AFve%0Aname"
    assert guarded.post("/adapters", asked, guarded.key).status == 403
    assert real.post("/adapters", asked).status == 401
    assert real.request("DELETE", "/adapters/first").status == 401
    missing = real.post("/adapters", asked | {"location": str(adapters / "absent")}, ADMIN)
    assert missing.status == 424

    assert real.post("/adapters", asked, ADMIN).json["id"] == asked["id"]
    assert {adapter["id"] for adapter in real.get("/adapters").json} == {"first", asked["id"]}
    reply = generate(real, adapter_id=asked["id"])
    assert reply.headers["x-adapter-id"] == path.removeprefix("/adapters/")
    assert real.request("DELETE", path, None, ADMIN).status == 200
    assert generate(real, adapter_id=asked["id"]).status == 424


def test_lorax_fetches_what_a_request_names(lorax, adapters, tmp_path):
    first, second = str(adapters / "first"), str(adapters / "second")
    alone = score(lorax, adapter_id=first, adapter_source="local")
    assert openai_score(lorax, model=first) == pytest.approx(alone, abs=1e-4)
    assert complete(lorax, model=str(adapters / "absent")).status == 424
    assert complete(lorax, model=str(tmp_path)).status == 403
    assert lorax.get("/adapters").json == []  # another caller's adapter is not listed

    def merged(*weights):
        merge = {"ids": [first, second], "weights": weights}
        return score(lorax, merged_adapters=merge, adapter_source="local")

    assert merged(1, 0) == pytest.approx(alone, abs=0.02)
    assert merged(0.5, 0.5) != pytest.approx(alone, abs=0.02)


def test_lorax_has_its_own_defaults_and_units(lorax):
    reply = lorax.post("/", {"inputs": PROMPT, "parameters": {"max_new_tokens": 1}})
    assert reply.json == [{"generated_text": " Paris"}]
    assert reply.headers["x-compute-time"] == reply.headers["x-total-time"]
    for asked, path in [
        ({"inputs": "a " * 250}, "/generate"),
        ({"prompt": "a " * 250}, "/v1/completions"),
    ]:
        first, second = (lorax.post(path, asked).json for _ in range(2))
        assert first.get("choices", first) == second.get("choices", second)
    assert lorax.post("/tokenize", {"inputs": "café au"}).json[-1]["stop"] == 7
    assert "lorax_request_count" in lorax.get("/metrics", {"Accept": "application/json"}).json
    assert lorax.get("/info").json["max_input_length"] == 255
