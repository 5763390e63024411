import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.front.api.scripts import ask

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "tgi", "temperature": 0, "max_tokens": 8}
PROMPT = "The capital of France is"

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's view of completions


@pytest.fixture(scope="module")
def client(real):
    # Strict: every reply is validated against OpenAI's types.
    return openai.OpenAI(base_url=f"{real.url}/v1", api_key="-", _strict_response_validation=True)


def test_chat_whole_and_streamed(client):
    asked = {**GREEDY, "messages": QUESTION, "max_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**asked)
    [choice] = whole.choices
    assert isinstance(whole, ChatCompletion)
    assert "Paris" in choice.message.content
    assert choice.finish_reason == "stop"
    scores = choice.logprobs.content
    assert b"".join(bytes(score.bytes) for score in scores).decode() == choice.message.content
    assert all(score.top_logprobs[0].logprob == score.logprob for score in scores)

    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        joined = stream.get_final_completion()
    assert joined.id != whole.id
    assert joined.choices[0].message.role == "assistant"
    assert joined.choices[0].message.content == choice.message.content
    assert joined.choices[0].logprobs.content == scores
    assert joined.usage.total_tokens == whole.usage.total_tokens
    assert 0 < joined.usage.prompt_tokens_details.cached_tokens < whole.usage.prompt_tokens


def test_n_gives_different_choices_that_a_seed_repeats(client):
    asked = {**GREEDY, "messages": ask("something"), "temperature": 2, "n": 2, "seed": -7}
    whole = client.chat.completions.create(**asked)
    texts = ["", ""]
    for chunk in client.chat.completions.create(**asked, stream=True):
        assert isinstance(chunk, ChatCompletionChunk)
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in whole.choices]
    assert texts[0] != texts[1]
    alone = client.chat.completions.create(**asked | {"n": 1})
    assert whole.usage.prompt_tokens == alone.usage.prompt_tokens


def test_content_parts_developer_role_and_a_continued_answer(real):
    def render(*messages):
        listed = [{"role": role, "content": content} for role, content in messages]
        return real.post("/chat_tokenize", {"messages": listed}).json["templated_text"]

    parts = [{"type": "text", "text": "One,"}, {"type": "text", "text": "two"}]
    assert render(("developer", "Count"), ("user", parts)) == render(
        ("system", "Count"), ("user", "One,\ntwo")
    )
    assert render(("user", "Count"), ("assistant", "One, tw")).endswith("assistant\nOne, tw")


def test_logit_bias_and_penalties(client, tokenizer):
    def complete(**options):
        bias = {str(tokenizer.token_to_id("Ġcat")): 100}
        return client.completions.create(**GREEDY, prompt=PROMPT, logit_bias=bias, **options)

    assert complete().choices[0].text == " cat" * 8
    plain = client.completions.create(**GREEDY, prompt="a a a a a a").choices[0].text
    for penalty, same in [(0, True), (2, False)]:
        options = {"presence_penalty": penalty, "frequency_penalty": penalty}
        text = client.completions.create(**GREEDY, prompt="a a a a a a", **options).choices[0].text
        assert (text == plain) == same


def test_completions_of_text_and_ids_in_a_batch(client, tokenizer):
    ids = tokenizer.encode(PROMPT).ids
    alone = client.completions.create(**GREEDY, prompt=PROMPT)
    assert isinstance(alone, Completion)
    text = alone.choices[0].text
    assert client.completions.create(**GREEDY, prompt=ids).choices[0].text == text
    batch = client.completions.create(**GREEDY, prompt=[ids[:2], ids], n=2)
    assert [choice.text == text for choice in batch.choices] == [False, False, True, True]
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (7, 32)


def test_the_headers_count_every_prompt_of_a_batch_once(faked):
    reply = faked.post("/v1/completions", {"prompt": [[5, 6], [5, 6, 7]], "n": 2, "max_tokens": 1})
    assert (reply.headers["x-prompt-tokens"], reply.headers["x-total-tokens"]) == ("5", "9")


def test_echo_scores_the_prompt(real):
    client = openai.OpenAI(base_url=f"{real.url}/v1", api_key="-")  # its types allow no null here
    asked = {**GREEDY, "prompt": PROMPT, "echo": True, "logprobs": 1}
    [whole] = client.completions.create(**asked).choices
    scores = whole.logprobs
    assert whole.text == "".join(scores.tokens)
    assert all(map(whole.text.startswith, scores.tokens, scores.text_offset))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None

    chunks = [chunk.choices[0] for chunk in client.completions.create(**asked, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [at for chunk in chunks for at in chunk.logprobs.text_offset] == scores.text_offset
    assert [chunk.finish_reason for chunk in chunks] == [None] * 7 + ["length"]

    [scored] = client.completions.create(**asked | {"prompt": whole.text, "max_tokens": 0}).choices
    assert scored.text == whole.text
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(scores.token_logprobs[1:], abs=1e-3)


def test_parse_gives_the_model_class(client):
    class Capital(BaseModel):
        is_paris: bool

    asked = {**GREEDY, "messages": QUESTION, "max_tokens": 60}
    reply = client.chat.completions.parse(**asked, response_format=Capital)
    assert isinstance(reply.choices[0].message.parsed, Capital)


def test_models_lists_the_base_and_named_adapters(client, smollm):
    assert [model.id for model in client.models.list()] == [str(smollm), "first"]
    assert client.models.retrieve(str(smollm)).id == str(smollm)
    assert client.models.retrieve("first").parent == str(smollm)
    with pytest.raises(openai.NotFoundError, match="no such model"):
        client.models.retrieve("absent")


def test_a_top_p_of_0_is_greedy_and_one_of_1_filters_nothing(real):
    def streamed(**fields):
        asked = {"messages": QUESTION, "max_tokens": 3, "temperature": 5, "seed": 1, **fields}
        *chunks, _ = real.stream("/v1/chat/completions", asked | {"stream": True})
        return "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)

    assert streamed(temperature=0) == streamed(top_p=0) != streamed(top_p=1) == streamed()


def test_a_bad_stream_is_refused_before_any_event(client):
    with pytest.raises(openai.UnprocessableEntityError, match="top_p") as caught:
        client.chat.completions.create(**GREEDY, messages=QUESTION, top_p=2, stream=True)
    assert (caught.value.param, caught.value.type) == ("top_p", "validation")
