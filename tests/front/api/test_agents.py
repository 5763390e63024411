"""Agent SDKs and frameworks, unmodified, each through a tool loop on the real shard."""

import inspect
import json

import pytest

from tests.support.agent_model import ANSWER, ARGUMENTS, CITY, RESULT
from tests.support.scripted import serve_scripted
from tests.support.server import serve
from tests.support.snapshots import snapshot

# The Agents SDK keeps its connections for the life of the process.
pytestmark = pytest.mark.asyncio(loop_scope="module")

DESCRIPTION = "The current weather in a city."
MAX_TURNS = 4


def openai_chat(question, get_weather):
    import openai

    function = {"name": "get_weather", "description": DESCRIPTION, "parameters": CITY}
    messages, tools = [{"role": "user", "content": question}], [{"function": function}]
    for _ in range(MAX_TURNS):
        reply = openai.OpenAI().chat.completions.create(model="tgi", messages=messages, tools=tools)
        messages.append(said := reply.choices[0].message)
        if not said.tool_calls:
            return said.content
        for call in said.tool_calls:
            result = get_weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def openai_responses(question, get_weather):
    import openai

    tool = {"type": "function", "name": "get_weather", "description": DESCRIPTION}
    asked = {"model": "tgi", "tools": [tool | {"parameters": CITY}], "input": question}
    for _ in range(MAX_TURNS):
        response = openai.OpenAI().responses.create(**asked)
        results = [
            {
                "type": "function_call_output",
                "call_id": item.call_id,
                "output": get_weather(**json.loads(item.arguments)),
            }
            for item in response.output
            if item.type == "function_call"
        ]
        if not results:
            return response.output_text
        asked |= {"input": results, "previous_response_id": response.id}
    return None


def anthropic_tool_runner(question, get_weather):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="tgi",
        max_tokens=200,
        messages=[{"role": "user", "content": question}],
        tools=[anthropic.beta_tool(get_weather)],
        thinking={"type": "adaptive"},
        max_iterations=MAX_TURNS,
    )
    return runner.until_done().content[-1].text


async def openai_agents(question, get_weather):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", tools=[function_tool(get_weather)])
    return (await Runner.run(agent, question, max_turns=MAX_TURNS)).final_output


async def openai_agents_streamed(question, get_weather):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Assistant", tools=[function_tool(get_weather)])
    run = Runner.run_streamed(agent, question, max_turns=MAX_TURNS)
    async for _ in run.stream_events():
        pass
    return run.final_output


def pydantic_ai(model, stream=False, **settings):
    async def loop(question, get_weather):
        from pydantic_ai import Agent

        agent = Agent(model, tools=[get_weather], model_settings=settings)

        async def read(_, events):
            async for _ in events:
                pass

        return (await agent.run(question, event_stream_handler=read if stream else None)).output

    return loop


def langchain(model, **options):
    def loop(question, get_weather):
        from langchain.agents import create_agent
        from langchain.chat_models import init_chat_model

        agent = create_agent(init_chat_model(model, **options), [get_weather])
        return agent.invoke({"messages": [("user", question)]})["messages"][-1].text

    return loop


THINK = {"type": "enabled", "budget_tokens": 1024}
FRAMEWORKS = {
    "pydantic_ai_responses": pydantic_ai("openai-responses:tgi"),
    "pydantic_ai_responses_streamed": pydantic_ai("openai-responses:tgi", stream=True),
    "pydantic_ai_chat_streamed": pydantic_ai("openai-chat:tgi", stream=True),
    "pydantic_ai_anthropic": pydantic_ai("anthropic:tgi", stream=True, anthropic_thinking=THINK),
    "langchain_chat": langchain("openai:tgi"),
    "langchain_responses": langchain("openai:tgi", use_responses_api=True, streaming=True),
    "langchain_anthropic": langchain("anthropic:tgi", thinking=THINK, streaming=True),
}
LOOPS = [
    *(openai_chat, openai_responses, anthropic_tool_runner, openai_agents, openai_agents_streamed),
    # Slow to import.
    *(pytest.param(loop, id=name, marks=pytest.mark.slow) for name, loop in FRAMEWORKS.items()),
]


@pytest.fixture
def run(monkeypatch):
    """Runs a loop against a server. Returns the cities that it looked up, and its answer."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")

    async def run(loop, server, question, result):
        monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "secret")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "secret")
        cities = []

        def get_weather(city: str) -> str:
            """The current weather in a city."""
            cities.append(city)
            return result

        answer = loop(question, get_weather)
        return cities, await answer if inspect.isawaitable(answer) else answer

    return run


@pytest.mark.parametrize("loop", LOOPS)
async def test_a_model_that_thinks_and_calls_in_its_own_notation(agent, run, loop):
    assert await run(loop, agent, "Say think", RESULT) == ([ARGUMENTS["city"]], ANSWER)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    call = ['[{"name": "get_weather", "arguments": {"city": "Os', 'lo"}}]']
    scripts = {"call": call, "answer": [ANSWER]}
    with serve_scripted(tmp_path_factory.mktemp("plain"), scripts) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
async def test_a_model_whose_template_knows_no_tools(plain, run, loop):
    assert await run(loop, plain, "Say call", RESULT) == (["Oslo"], ANSWER)


@pytest.fixture(scope="module")
def smollm_1_7b(tmp_path_factory):
    """The clients set no temperature, so the model's own defaults make it greedy."""
    folder = tmp_path_factory.mktemp("greedy")
    for path in snapshot("HuggingFaceTB/SmolLM2-1.7B-Instruct").iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "top_k": 1}')
    with serve(folder, "--mode", "openai", "--max-total-tokens", 1024) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("loop", [openai_chat, anthropic_tool_runner, openai_agents])
async def test_a_real_model_on_the_fallback(smollm_1_7b, run, loop):
    cities, answer = await run(loop, smollm_1_7b, "What is the weather in Oslo?", "Sunny, 21 °C")
    assert (cities, "21" in answer) == (["Oslo"], True), answer
