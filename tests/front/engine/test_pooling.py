"""The engine's own part in a pooling request."""

import pytest
from tokenizers import Tokenizer

from tests.support.server import serve
from tests.support.tiny_encoders import SEQUENCE, make_model, run_oracle


def test_a_classifier_scores_the_last_token_that_is_not_padding(tmp_path):
    """A reward model's pad token is often the one that ends each turn of its chats."""
    folder, oracle = make_model(tmp_path, "llama", SEQUENCE, num_labels=1, pad_token_id=2)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = ["The user asks." + tokenizer.id_to_token(2) * count for count in (0, 1, 3)]
    expected = [run_oracle(oracle, tokenizer.encode(text).ids).item() for text in texts]
    with serve(folder, "--dtype", "float32", "--kernels", "reference") as server:
        reply = server.post("/predict", {"inputs": [[text] for text in texts], "raw_scores": True})
    assert [label["score"] for [label] in reply.json] == pytest.approx(expected, abs=1e-4)
