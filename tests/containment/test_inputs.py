"""Small bodies that stand for much work: repeated queries, huge texts, and images that unpack."""

import pytest
from PIL import Image

from tests.support.caps import MIB, serve_capped
from tests.support.completions import at_once
from tests.support.fake_shard import Fake
from tests.support.images import file_of, image_part

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
def reranker(ms_marco):
    flags = ("--auto-truncate", "--max-client-batch-size", 4096)
    fake = Fake(max_step_tokens=4096)
    with serve_capped(ms_marco, *flags, fake=fake, max_bytes=500 * MIB) as server:
        yield server
        assert server.post("/rerank", {"query": "a", "texts": ["b"]}).status == 200
        assert "Traceback" not in server.log


def test_a_query_counts_once_for_each_document(reranker):
    reply = reranker.post("/rerank", {"query": "a " * 600, "texts": ["b"] * 4096})
    assert reply.status == 422 and "`texts[2048]` takes the request over 1048576" in reply.text


@pytest.mark.slow
def test_a_text_that_would_be_cut_is_not_tokenised_whole(reranker):
    reply = reranker.post("/rerank", {"query": "a", "texts": ["!" * 1_990_000]})
    assert reply.status == 422 and "less than 1048576 tokens" in reply.text


def test_a_small_file_of_many_pixels_is_refused_from_its_header(smolvlm):
    chat = [{"role": "user", "content": [image_part(file_of(Image.new("1", (12_000, 12_000))))]}]
    with serve_capped(smolvlm, fake=Fake(image_cache_bytes=4096), max_bytes=500 * MIB) as server:
        replies = at_once(
            lambda path: server.post(path, {"messages": chat}),
            ["/v1/chat/completions", "/tokenize", "/chat_tokenize"] * 2,
        )
    assert all(reply.status == 422 and "--max-image-pixels" in reply.text for reply in replies)
