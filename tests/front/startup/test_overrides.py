import json

import pytest

from tgi_py.errors import Fault
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.startup.overrides import override_files
from tgi_py.settings import Settings

TEMPLATE = "<{{ messages[0].content }}>"


def test_a_given_template_replaces_all_of_the_models_own():
    files = {
        "tokenizer_config.json": json.dumps({"chat_template": "old"}).encode(),
        "additional_chat_templates/tool_use.jinja": b"old",
    }
    override_files(files, Settings(chat_template=TEMPLATE))
    template = ChatTemplate(files)
    assert (template.names, template.default_source) == (("default",), TEMPLATE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "which does not exist"),
        ("", "not a template that renders"),
        (json.dumps({"chat_template": TEMPLATE}), "not a template that renders"),
        ("\n{% for message in messages %}", "broken at line 2"),
    ],
)
def test_a_template_that_cannot_work_stops_the_start(tmp_path, content, message):
    path = tmp_path / "template.jinja"
    if content is not None:
        path.write_text(content)
    with pytest.raises(Fault, match=message):
        override_files({}, Settings(chat_template=str(path)))
