import json

import pytest

from tgi_py.errors import Fault, TemplateError
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Héllo <b>"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<météo>"}}]
WITH_TOOLS = """{{ bos_token }}
{% if tools is not none %}{{ tools | tojson(indent=1) }}{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}
[{{ message.role }}] {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}[assistant]{% endif %}"""


def template_of(source):
    return ChatTemplate({"chat_template.jinja": source.encode()})


@pytest.fixture(scope="module")
def with_bos(llama, tmp_path_factory):
    """A model whose template writes BOS, and whose tokenizer adds one."""
    folder = tmp_path_factory.mktemp("with-bos")
    (folder / "tokenizer.json").write_bytes(llama.json)
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    (folder / "chat_template.jinja").write_text(WITH_TOOLS)
    return folder


@pytest.mark.parametrize("model", ["smollm", "with_bos"])
def test_ids_equal_those_of_transformers(model, request):
    from transformers import PreTrainedTokenizerFast

    folder = request.getfixturevalue(model)
    files = {path.name: path.read_bytes() for path in folder.glob("*.j*")}
    tokenizer, template = Tokenizer(files), ChatTemplate(files)
    oracle = PreTrainedTokenizerFast.from_pretrained(folder)
    system = {"role": "system", "content": "Be brief."}
    begun = {"role": "assistant", "content": "Héllo "}
    for chat, tools in [(HELLO, None), ([system, *HELLO], TOOLS), ([*HELLO, begun], None)]:
        continued = chat[-1] is begun
        expected = oracle.apply_chat_template(
            chat, tools, add_generation_prompt=not continued, continue_final_message=continued
        )["input_ids"]
        text = template.render(chat, tools=tools, continue_final_message=continued)
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == expected
        assert model == "smollm" or ids.count(1) == 1


def test_a_calls_arguments_reach_the_template_as_an_object():
    call = {"function": {"name": "weather", "arguments": '{"city": "Nice"}'}}
    chat = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}]
    text = template_of(WITH_TOOLS).render(chat)
    assert '{"city": "Nice"}' in text
    assert text.endswith("[assistant]")


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "{{ tools }}"},
        {"tokenizer_config.json": '{"chat_template": NAMED}'},
        {"chat_template.json": '{"chat_template": NAMED}'},
        {"chat_template.json": '{"chat_template": {"default": "plain", "tool_use": "{{tools}}"}}'},
    ],
)
def test_named_templates_are_found_wherever_they_are_saved(files):
    named = [
        {"name": "default", "template": "plain"},
        {"name": "tool_use", "template": "{{ tools }}"},
    ]
    template = ChatTemplate(
        {name: text.replace("NAMED", json.dumps(named)).encode() for name, text in files.items()}
    )
    assert "tools" in template.variables
    assert template.render(HELLO) == "plain"
    assert "weather" in template.render(HELLO, tools=TOOLS)


def test_a_model_with_named_templates_but_no_default():
    with pytest.raises(TemplateError, match="named 'default', only rag"):
        ChatTemplate({"additional_chat_templates/rag.jinja": b"x"}).render(HELLO)


@pytest.mark.parametrize("saved", [5, ["plain"], [{"name": "default", "template": None}]])
def test_a_template_that_is_no_text_is_a_fault(saved):
    with pytest.raises(Fault, match=r"^chat_template cannot be read"):
        ChatTemplate({"tokenizer_config.json": json.dumps({"chat_template": saved}).encode()})


def test_the_variables_of_a_template_that_is_nested_too_deep():
    assert template_of("{{" + "(" * 999 + "a" + ")" * 999 + "}}").variables == set()


def test_a_mention_of_tools_is_not_a_use():
    assert template_of("You have no tools. {{ messages }}").variables == {"messages"}


def test_variables_cannot_replace_the_messages():
    template = template_of("{{ thinking }} {{ messages | length }}")
    assert template.render(HELLO, variables={"thinking": False, "messages": []}) == "False 1"


def test_a_model_without_a_template_says_so():
    with pytest.raises(TemplateError, match="no chat template"):
        ChatTemplate({}).render(HELLO)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "^Roles must alternate$"),
        ("ok\n{% if %}", "broken at line 2"),
        ("{% break %}", "broken: 'break' outside loop"),
        pytest.param("{{" + "(" * 999 + "1" + ")" * 999 + "}}", "broken: maximum rec", id="deep"),
        ("{{ messages[0].content + 1 }}", "failed on these messages"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages[0].update(role=1) }}", "unsafe"),
        ("{% for _ in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "renders to over"),
    ],
)
def test_a_template_that_fails_gives_the_reason(source, message):
    with pytest.raises(TemplateError, match=message):
        template_of(source).render(HELLO)
