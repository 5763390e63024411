import json

import pytest

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.anthropic.request_types import CountTokensRequest
from tgi_py.front.api.decoding import convert, decode
from tgi_py.front.api.pooling.types import ClassifyRequest
from tgi_py.front.api.responses.request_types import ResponsesRequest


@pytest.mark.parametrize(
    ("kind", "body", "message"),
    [
        (
            ClassifyRequest,
            {"parameters": {"aggregation_strategy": "first"}},
            "`parameters.aggregation_strategy` must be one of none, simple. Given: 'first'",
        ),
        (
            CountTokensRequest,
            {"messages": [{"role": "us\ner"}]},
            "`messages[0].role` must be one of assistant, system, user. Given: 'us\\ner'",
        ),
        (
            ResponsesRequest,
            {"tool_choice": "any"},
            "`tool_choice` must be one of auto, none, required. Given: 'any'",
        ),
        (
            ResponsesRequest,
            {"tool_choice": {"mode": "any"}},
            "`tool_choice.mode` must be one of auto, required. Given: 'any'",
        ),
    ],
)
def test_a_value_that_is_not_a_choice_is_refused_with_the_choices(kind, body, message):
    for read, given in ((decode, json.dumps(body).encode()), (convert, body)):
        with pytest.raises(InvalidRequest) as caught:
            read(given, kind)
        assert caught.value.message == message
