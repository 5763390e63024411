"""Medusa heads, in both of TGI's layouts."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.models.compare import TOLERANCE
from tests.shard.speculation.drafting import assert_exact, drafting, worst_logit_error
from tests.shard.speculation.heads import (
    CYCLE,
    counting_llama,
    counting_medusa,
    random_medusa,
    write_medusa,
)
from tests.support.loading import prepare_load
from tests.support.tiny import make_tiny
from tgi_py.errors import Fault

LAYOUTS = pytest.mark.parametrize("own_heads", [True, False], ids=["own heads", "LM head"])


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return counting_llama(tmp_path_factory.mktemp("counter"))


@pytest.mark.parametrize(("own_heads", "num_blocks"), [(True, 2), (False, 1)])
def test_logits_match_plain_torch(tiny_llama, oracle, tmp_path, own_heads, num_blocks):
    tensors = random_medusa(own_heads, num_blocks)
    heads = write_medusa(tmp_path / "heads", tiny_llama, tensors, num_blocks=num_blocks)

    def expected(tokens, drafts):
        head, x = len(drafts), oracle.model(torch.tensor([tokens[:-1]])).last_hidden_state[0, -1]
        for block in range(num_blocks):
            name = f"{head}.{block}.linear"
            x = x + F.silu(F.linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"]))
        return F.linear(x, tensors.get(f"{head}.{num_blocks}.weight", oracle.lm_head.weight))

    assert worst_logit_error(drafting(tiny_llama, draft_model=heads), expected) < TOLERANCE


@LAYOUTS
@pytest.mark.parametrize("dtype", ["float32", None], ids=["dense", "int8"])
def test_heads_that_are_right_are_accepted(counter, tmp_path, own_heads, dtype):
    heads = write_medusa(tmp_path / "heads", counter, counting_medusa(own_heads))
    driver = drafting(counter, draft_model=heads, dtype=dtype)
    outs = driver.generate([CYCLE[:3], CYCLE[9:20]], 41)
    assert [out.tokens for out in outs] == [CYCLE[3:44], CYCLE[20:61]]
    assert driver.num_accepted_drafts == driver.num_draft_tokens == 2 * 30  # 3 of every 4 tokens


def test_drafts_change_no_answer(counter, tmp_path):
    heads = write_medusa(tmp_path / "heads", counter, counting_medusa(own_heads=True))
    assert_exact(drafting(counter, draft_model=heads, with_ngrams=True), (CYCLE * 2)[:70])


def test_heads_given_as_the_model_draft_for_their_base(tiny_llama, tmp_path):
    heads = write_medusa(tmp_path / "heads", tiny_llama, random_medusa(own_heads=True))
    load, _ = prepare_load(heads, speculate=None, source="local")
    assert (load.settings.model_id, load.settings.served_model_name) == (str(tiny_llama), (heads,))
    assert load.medusa.num_heads == 3
    assert prepare_load(heads, speculate=0)[0].medusa is None

    config = {"medusa_num_heads": 3}
    (tmp_path / "heads/config.json").write_text(json.dumps(config))
    with pytest.raises(Fault, match="Medusa heads rather than a model, and names no base model"):
        prepare_load(heads)


def test_heads_in_a_pickle_as_their_trainer_saves_them(tiny_llama, tmp_path):
    heads = write_medusa(tmp_path / "heads", tiny_llama, {})
    (tmp_path / "heads/medusa_lm_head.safetensors").unlink()
    torch.save(random_medusa(own_heads=True), tmp_path / "heads/medusa_lm_head.pt")
    assert drafting(heads).worker.proposer.max_depth == 3


def test_heads_that_do_not_fit_are_refused(tiny_llama, tmp_path):
    tensors = random_medusa(own_heads=True)
    wider = make_tiny(tmp_path / "wider", hidden_size=128)
    with pytest.raises(Fault, match=r"for another model: 0.0.linear.weight is \[64, 64\], not"):
        prepare_load(write_medusa(tmp_path / "narrow", wider, tensors), speculate=None)
    with pytest.raises(Fault, match=r"that its Medusa heads need: 3\.0\.linear\.weight"):
        prepare_load(write_medusa(tmp_path / "few", tiny_llama, tensors, 4), speculate=None)
