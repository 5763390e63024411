"""Tokenizers that the tests of text and of chat templates share."""

import io
import json
from pathlib import Path

import pytest

from tgi_py.front.text.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def smollm_files(smollm):
    return {path.name: path.read_bytes() for path in smollm.glob("*.json")}


@pytest.fixture(scope="session")
def byte_level(smollm_files):
    return Tokenizer(smollm_files)


@pytest.fixture(scope="session")
def prose():
    """Lines of English and code that every installation has."""
    lines = Path(json.__file__).read_text().splitlines()
    return [line.strip() for line in lines if line.strip()]


@pytest.fixture(scope="session")
def train(prose):
    """Trains a SentencePiece model, by default with LLaMA's options."""
    import sentencepiece

    def train(**changes):
        options = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 600, "num_threads": 1}
        options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(prose), model_writer=model, minloglevel=2, **options | changes
        )
        return model.getvalue()

    return train


@pytest.fixture(scope="session")
def llama_files(train):
    """As the first LLaMA uploads have them: no tokenizer.json, and empty token names."""
    config = {"bos_token": "", "eos_token": "", "tokenizer_class": "LLaMATokenizer"}
    return {
        "tokenizer.model": train(),
        "tokenizer_config.json": json.dumps(config).encode(),
        "special_tokens_map.json": b"{}",
        "config.json": b'{"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1}',
    }


@pytest.fixture(scope="session")
def llama(llama_files):
    return Tokenizer(llama_files)
