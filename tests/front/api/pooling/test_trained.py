"""Trained embedders of other families and layouts, against sentence-transformers."""

import pytest

from tests.front.api.pooling.test_embed import LONG, TEXTS, assert_same
from tests.support.snapshots import snapshot
from tgi_py import LLM

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "repo",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_vectors_match_and_do_not_depend_on_the_batch(repo):
    from sentence_transformers import SentenceTransformer

    folder, texts = snapshot(repo), [*TEXTS, " Two  spaces,\n\na line's end\n", LONG]
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    with LLM(folder, device="cpu") as llm:
        vectors = llm.embed(texts, truncate=True)
        assert (llm.embed(texts[3]) == vectors[3]).all()
    assert_same(vectors, expected)
