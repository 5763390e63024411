"""The classification routes and their clients, on trained models, against transformers."""

import json
import subprocess

import pytest
from huggingface_hub import InferenceClient
from transformers import pipeline

from tests.front.api.test_clients import OLD_PYTHON
from tests.support.server import serve

pytestmark = pytest.mark.slow

TEXTS = ["Zoë Müller-Wrzesniewski 🙂 left the United Nations for New York.", "Nobody is here."]
LORAX_CLIENT = """
import json, sys, lorax
ner, embedder, texts = lorax.Client(sys.argv[1]), lorax.Client(sys.argv[2]), sys.argv[3:]
batch = [each.entities for each in ner.classify_batch(texts)]
print(json.dumps([ner.classify(texts[0]).entities, batch, embedder.embed(texts[0]).embeddings]))
"""


@pytest.fixture(scope="module")
def tagger(bert_ner):
    with serve(bert_ner, "--mode", "lorax") as server:
        yield server


@pytest.mark.parametrize("strategy", ["simple", "none"])
def test_entities(tagger, bert_ner, strategy):
    expected = pipeline("ner", str(bert_ner), aggregation_strategy=strategy)(TEXTS[0])
    got = InferenceClient(tagger.url).token_classification(TEXTS[0], aggregation_strategy=strategy)
    assert len(got) == len(expected) > 2
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.start, ours.end) == (theirs["start"], theirs["end"])
        assert ours.entity_group == (theirs.get("entity_group") or theirs["entity"])
        assert ours.score == pytest.approx(theirs["score"], abs=2e-3)
        assert ours.word == TEXTS[0][ours.start : ours.end]


def test_loraxs_client(tagger, minilm):
    if not OLD_PYTHON.exists():
        pytest.skip("the old clients are not installed: run `make clients`")
    with serve(minilm, "--mode", "lorax") as embedder:
        command = [OLD_PYTHON, "-c", LORAX_CLIENT, tagger.url, embedder.url, *TEXTS]
        entities, batch, vector = json.loads(subprocess.check_output(command))
    assert batch == [entities, []] and entities[-1]["word"] == "New York"
    assert len(vector) == 384


def test_labels(sst2):
    oracle = pipeline("text-classification", str(sst2), top_k=None)
    with serve(sst2) as server:
        [expected] = oracle([TEXTS[1]])
        close = [each | {"score": pytest.approx(each["score"], abs=1e-3)} for each in expected]
        assert server.post("/predict", {"inputs": TEXTS[1]}).json == close
        [best] = InferenceClient(server.url).text_classification(TEXTS[1], top_k=1)
        assert best.label == expected[0]["label"]
        assert "use /predict" in server.post("/classify", {"inputs": "a"}).text
