"""What the front's client of a shard remembers."""

from unittest.mock import AsyncMock, Mock

import pytest

from tgi_py.errors import InvalidRequest
from tgi_py.front.shards.client import ShardClient
from tgi_py.protocol.request import Grammar, GrammarKind


async def test_only_a_recent_grammar_that_compiled_is_not_sent_again():
    client = ShardClient("shard 0", Mock)
    client._stub.CompileGrammar = rpc = AsyncMock()

    async def is_sent(pattern):
        rpc.reset_mock()
        await client.compile_grammar(Grammar(GrammarKind.REGEX, pattern))
        return rpc.called

    assert [await is_sent(each) for each in ("old", "used", "old")] == [True, True, False]
    for number in range(100):
        assert (await is_sent(str(number)), await is_sent("used")) == (True, False)
    assert await is_sent("old")
    rpc.side_effect = InvalidRequest("the grammar is not valid")
    for _ in range(2):
        with pytest.raises(InvalidRequest):
            await is_sent("(")
