import pytest
import tiktoken

from tgi_py.errors import InvalidRequest
from tgi_py.front.api.pooling import openai_ids


async def test_a_failed_download_is_refused_with_the_remedy_and_tried_again(monkeypatch, request):
    calls = []

    def get_encoding(name):
        calls.append(name)
        if len(calls) == 1:
            raise OSError("no route to host")
        return "the encoding"

    monkeypatch.setattr(tiktoken, "get_encoding", get_encoding)
    request.addfinalizer(openai_ids._start_loading.cache_clear)
    with pytest.raises(InvalidRequest, match=r"check_embedding_ctx_length.*TIKTOKEN_CACHE_DIR"):
        await openai_ids.openai_encoding("input")
    for _ in range(2):
        assert await openai_ids.openai_encoding("input") == "the encoding"
    assert calls == ["cl100k_base"] * 2
