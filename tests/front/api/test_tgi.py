import json
from contextlib import closing

import jsonschema
import pytest

from tests.front.api.scripts import ask

PROMPT = "The capital of France is"


def body(inputs=PROMPT, **parameters):
    return {"inputs": inputs, "parameters": {"max_new_tokens": 4, **parameters}}


def generate(server, **parameters):
    reply = server.post("/generate", body(details=True, **parameters))
    assert reply.status == 200, reply.text
    return reply.json


def test_generate_answers_with_details_and_headers(real):
    reply = real.post("/generate", body(decoder_input_details=True, top_n_tokens=2))
    text, details = reply.json["generated_text"], reply.json["details"]
    assert text.startswith(" Paris")
    assert "".join(token["text"] for token in details["tokens"]) == text
    assert "".join(token["text"] for token in details["prefill"]) == PROMPT
    assert [token["logprob"] is None for token in details["prefill"]] == [True] + 4 * [False]
    assert [top[0] for top in details["top_tokens"]] == details["tokens"]
    assert (details["finish_reason"], details["seed"]) == ("length", None)
    counts = ["prompt-tokens", "generated-tokens", "total-tokens", "compute-characters"]
    assert [int(reply.headers[f"x-{name}"]) for name in counts] == [5, 4, 9, len(PROMPT)]
    parts = [int(reply.headers[f"x-{name}-time"]) for name in ("validation", "queue", "inference")]
    assert sum(parts) == pytest.approx(int(reply.headers["x-total-time"]), abs=3)
    assert sum(parts) == pytest.approx(1000 * float(reply.headers["x-compute-time"]), abs=3)


def test_a_stream_has_the_same_tokens_and_no_done(real):
    whole = generate(real)
    events = list(real.stream("/generate_stream", body(details=True)))
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert [event["index"] for event in events] == [1, 2, 3, 4]
    assert [event["generated_text"] for event in events] == [None] * 3 + [whole["generated_text"]]
    assert events[-1]["details"]["input_length"] == events[-1]["details"]["prompt_tokens"] == 5


def test_the_root_gives_a_list_and_the_full_text(real):
    text = generate(real)["generated_text"]
    assert real.post("/", body()).json == [{"generated_text": PROMPT + text}]
    assert real.post("/", body(return_full_text=False)).json == [{"generated_text": text}]
    assert list(real.stream("/", body() | {"stream": True}))[-1]["generated_text"] == PROMPT + text
    assert real.post("/generate", body() | {"stream": True}).json == {"generated_text": text}


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1, "top_p": 1, "top_k": None, "unknown": [1]}, False),
        ({"temperature": 0, "do_sample": True}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.5, "do_sample": False}, True),
        ({"top_k": 3}, True),
        ({"typical_p": 0.9}, True),
    ],
)
def test_what_turns_sampling_on(faked, parameters, samples):
    assert (generate(faked, **parameters)["details"]["seed"] is not None) == samples


@pytest.mark.parametrize("fields", [{}, {"cache_salt": "tenant"}])
def test_leaving_parameters_out_samples(real, fields):
    def first_token():
        with closing(real.stream("/generate_stream", {"inputs": "A word:", **fields})) as events:
            return next(events)["token"]["id"]

    # It can have no seed. No token is likely here, so 100 equal draws never happen.
    first = first_token()
    assert any(first_token() != first for _ in range(100))


def test_a_reported_seed_repeats_the_answer(real):
    first = generate(real, temperature=1.5)
    assert generate(real, temperature=1.5, seed=first["details"]["seed"]) == first


def test_best_of_keeps_the_likeliest(real):
    def mean(details):
        return sum(token["logprob"] for token in details["tokens"]) / details["generated_tokens"]

    details = generate(real, best_of=2, temperature=2)["details"]
    [other] = details["best_of_sequences"]
    assert other["seed"] != details["seed"]
    assert mean(details) >= mean(other)


def test_truncate_keeps_the_end(real):
    prefill = generate(real, truncate=2, decoder_input_details=True)["details"]["prefill"]
    assert [token["text"] for token in prefill] == [" France", " is"]


def test_a_watermark_changes_the_distribution(real):
    assert generate(real, watermark=True)["details"] != generate(real)["details"]


def test_tokenize_counts_bytes(real, tokenizer):
    tokens = real.post("/tokenize", {"inputs": "café au"}).json
    assert [token["id"] for token in tokens] == tokenizer.encode("café au").ids
    assert (tokens[-1]["text"], tokens[-1]["start"], tokens[-1]["stop"]) == (" au", 5, 8)


def test_the_platforms_routes_agree_with_the_plain_ones(real):
    text = generate(real)["generated_text"]
    chat = {"messages": ask("hello"), "temperature": 0, "max_tokens": 3}
    said = real.post("/v1/chat/completions", chat).json["choices"][0]["message"]["content"]
    assert real.post("/invocations", body()).json == [{"generated_text": PROMPT + text}]
    assert real.post("/invocations", chat).json["choices"][0]["message"]["content"] == said
    completion = {"prompt": PROMPT, "temperature": 0, "max_tokens": 4}
    assert real.post("/invocations", completion).json["choices"][0]["text"] == text
    vertex = real.post("/vertex", {"instances": [body(do_sample=False), chat]})
    assert vertex.json == {"predictions": [text, said]}
    kserve = body() | {"inputs": [{"data": list(PROMPT.encode())}], "outputs": [{"name": "out"}]}
    [output] = real.post("/v2/models/m/versions/1/infer", kserve).json["outputs"]
    assert (output["name"], bytes(output["data"]).decode()) == ("out", text)
    assert real.get("/v2/health/live").json == {"live": True}


@pytest.mark.parametrize("path", ["/", "/health", "/ping", "/live", "/startup"])
def test_probes_give_an_empty_200(real, path):
    reply = real.get(path, {"Accept": "text/html, */*", "User-Agent": "Java/17"})
    assert (reply.status, reply.text) == (200, "")


def _nullable(node):
    """OpenAPI 3.0's `nullable`, in JSON Schema."""
    if isinstance(node, list):
        return list(map(_nullable, node))
    if not isinstance(node, dict):
        return node
    plain = {key: _nullable(value) for key, value in node.items()}
    return {"anyOf": [plain, {"type": "null"}]} if node.get("nullable") is True else plain


def test_replies_fit_the_schemas_of_tgi_and_our_own(real, shared):
    theirs = _nullable(json.loads((shared / "data" / "tgi-openapi.json").read_text()))
    ours = real.get("/api-doc/openapi.json").json
    rich = body(details=True, top_n_tokens=2, do_sample=True)
    best_of = body(best_of=2, do_sample=True, decoder_input_details=True, top_n_tokens=1)
    replies = [
        ("GenerateResponse", real.post("/generate", best_of).json),
        ("GenerateResponse", real.post("/", body()).json[0]),
        *(("StreamResponse", event) for event in real.stream("/generate_stream", rich)),
        *(("SimpleToken", token) for token in real.post("/tokenize", body()).json),
        ("ChatTokenizeResponse", real.post("/chat_tokenize", {"messages": ask("hi")}).json),
        ("Info", real.get("/info").json),
        ("ErrorResponse", real.post("/generate", body(top_p=2)).json),
    ]
    for name, reply in replies:
        for document in (theirs, ours):
            schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
            jsonschema.Draft202012Validator(schema).validate(reply)
    assert set(theirs["paths"]) <= set(ours["paths"])
