"""On real weights, the library and `tgi-py batch` give the replies of the HTTP routes."""

import json
import re

import pytest

from tests.support import agent_model
from tests.support.server import ROOT, Command, serve
from tgi_py import LLM, OutputMessage, ToolCall

PROMPTS = ["The capital of France is", [504, 3151, 314], "猫 means", "def fibonacci(n):"]
CHAT = [{"role": "user", "content": "Name a colour."}]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOL = {"type": "function", "function": {"name": "check", "parameters": SCHEMA}}
COMPLETION_FIELDS = [
    {"max_tokens": 12, "temperature": 0, "logprobs": 2, "echo": True},
    {"max_tokens": 12, "seed": 5, "top_p": 0.9, "n": 2, "stop": "."},
]
CHAT_FIELDS = [
    {"max_tokens": 12, "seed": 3, "logprobs": True, "top_logprobs": 2},
    {"max_tokens": 30, "temperature": 0, "response_format": {"type": "json", "value": SCHEMA}},
    {"max_tokens": 40, "temperature": 0, "tools": [TOOL], "tool_choice": "check"},
]
REQUESTS = [
    *(("/v1/completions", {"prompt": p, **f}) for f in COMPLETION_FIELDS for p in PROMPTS),
    *(("/v1/chat/completions", {"messages": CHAT, **fields}) for fields in CHAT_FIELDS),
]


def stable(value):
    """A reply as JSON, without its random ids, its time and what the prefix cache held."""
    text = json.dumps(value)
    return json.loads(re.sub(r'"(id|created|cached_tokens)": ("[^"]*"|\d+)', r'"\1": 0', text))


@pytest.fixture(scope="module")
def served(smollm):
    with serve(smollm, "--device", "cpu") as server:
        replies = [server.post(*request) for request in REQUESTS]
        chunks = list(server.stream(REQUESTS[-3][0], REQUESTS[-3][1] | {"stream": True}))
    assert [reply.status for reply in replies] == [200] * len(REQUESTS)
    assert "Paris" in replies[0].json["choices"][0]["text"]
    return stable([reply.json for reply in replies]), stable(chunks[:-1])


def test_the_library(smollm, served):
    with LLM(smollm, device="cpu") as llm:
        replies = [
            reply for fields in COMPLETION_FIELDS for reply in llm.generate(PROMPTS, **fields)
        ]
        replies += [reply for fields in CHAT_FIELDS for reply in llm.chat(CHAT, **fields)]
        chunks = list(llm.stream(CHAT, **CHAT_FIELDS[0]))
    assert stable([reply.to_dict() for reply in replies]) == served[0]
    assert stable([chunk.to_dict() for chunk in chunks]) == served[1]
    assert "".join(chunk.text for chunk in chunks) == replies[-3].text != ""


def test_a_tool_loop_with_reasoning(tmp_path):
    tools = [{"function": {"name": "get_weather", "parameters": agent_model.CITY}}]
    messages = [{"role": "user", "content": "Say think"}]
    with LLM(agent_model.write(tmp_path), kernels="reference", max_batch_size=2) as llm:
        [first], chunks = llm.chat(messages, tools=tools), list(llm.stream(messages, tools=tools))
        [brief] = llm.chat(messages, thinking_token_budget=1)
        [call], said = first.tool_calls, first.choices[0].message
        messages += [said, {"role": "tool", "tool_call_id": call.id, "content": agent_model.RESULT}]
        [second] = llm.chat(messages, tools=tools)
    assert isinstance(call, ToolCall) and isinstance(said, OutputMessage)
    assert (first.reasoning, first.text) == (agent_model.THOUGHT, agent_model.PROSE)
    assert "".join(chunk.reasoning for chunk in chunks) == first.reasoning
    arguments = "".join(part.function.arguments for chunk in chunks for part in chunk.tool_calls)
    assert json.loads(arguments) == json.loads(call.function.arguments) == agent_model.ARGUMENTS
    assert (brief.reasoning, second.text, second.tool_calls) == ("I need", agent_model.ANSWER, [])


def test_a_batch_file(smollm, served, tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = (
        {"custom_id": str(index), "method": "POST", "url": url, "body": body}
        for index, (url, body) in enumerate(REQUESTS)
    )
    source.write_text("\n".join(map(json.dumps, lines)))
    with Command("batch", "--model-id", smollm, "--device", "cpu", source, out) as command:
        assert command.wait() == 0
    records = map(json.loads, out.read_text().splitlines())
    assert stable([record["response"]["body"] for record in records]) == served[0]


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1, 2])
def test_the_manuals_examples_run(smollm, capsys, index):
    page = (ROOT / "docs" / "library.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[index]
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(smollm)), {})
    assert len(capsys.readouterr().out.split()) >= 3
