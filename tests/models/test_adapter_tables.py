"""Adapters with an embedding or an LM head of their own, against what PEFT loads from the files."""

import asyncio
import copy
import dataclasses

import pytest
import torch
from tokenizers import Tokenizer

from tests.models.compare import FLAGS, TOLERANCE, distance, prompt
from tests.support.adapters import choose, generate, make_adapter, rewrite
from tests.support.completions import generate as complete
from tests.support.hub import fake_hub
from tests.support.loading import prepare_load
from tests.support.runner import Driver
from tests.support.server import serve
from tests.support.tiny import load_oracle, oracle_logprobs
from tgi_py.cli.doctor import examine
from tgi_py.errors import Fault, RequestError
from tgi_py.front.lora import peft_config
from tgi_py.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = prompt(20)
BOTH = ["embed_tokens", "lm_head"]


def resized(base, added):
    model = copy.deepcopy(base)
    torch.manual_seed(1)
    model.resize_token_embeddings(base.config.vocab_size + added, mean_resizing=False)
    return model


def train(folder, base, added=0, **options):
    """Saves an adapter, and returns it as PEFT loads it again."""
    from peft import PeftModel

    trained = make_adapter(folder, resized(base, added), **options)
    trained.save_pretrained(folder, save_embedding_layers=bool(added))
    loaded = resized(base, added)
    if added:  # so that only the files can have brought the new rows
        loaded.get_input_embeddings().weight.data.zero_()
    return PeftModel.from_pretrained(loaded, folder).eval()


def start(folder, adapter, **flags):
    flags |= {"adapter_id": str(adapter), "adapter_source": "local", "device": "cpu"}
    return Driver(folder, **FLAGS | flags)


@pytest.mark.parametrize(
    ("tied", "added", "options", "merge"),
    [
        (False, 0, {"modules_to_save": BOTH}, False),
        (False, 0, {"modules_to_save": ["lm_head"]}, True),
        (True, 0, {"modules_to_save": ["lm_head"]}, False),
        (True, 0, {"modules_to_save": ["embed_tokens"]}, False),
        (True, 0, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
        (True, 0, {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}, False),
        (True, 3, {"modules_to_save": BOTH}, True),
        (True, 3, {}, False),
        (False, 3, {"modules_to_save": ["embed_tokens"], "target_modules": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_the_logprobs_are_pefts(tiny, tmp_path, tied, added, options, merge):
    folder, base = tiny("llama", tie_word_embeddings=tied)
    oracle = train(tmp_path, base, added, **options)
    ids = [*PROMPT, base.config.vocab_size + added - 1, *PROMPT[:3]]
    driver = start(folder, tmp_path, merge_adapter_weights=merge)
    assert distance(oracle, [ids], generate(driver, [None], [ids])) < TOLERANCE


def test_a_head_with_a_bias(tiny, tmp_path):
    folder, base = tiny("phi")
    oracle = train(tmp_path, base, 2, modules_to_save=BOTH)
    assert (
        distance(oracle, [PROMPT], generate(start(folder, tmp_path), [None], [PROMPT])) < TOLERANCE
    )


def test_the_copies_that_older_peft_saved_are_passed_over(tiny, tmp_path):
    folder, base = tiny("llama", tie_word_embeddings=False)
    oracle = train(tmp_path, base, modules_to_save=["lm_head"])
    head = "base_model.model.lm_head."
    stale = {f"{head}original_module.weight": base.lm_head.weight.data.clone()}
    rewrite(
        tmp_path,
        lambda old: old | stale | {f"{head}modules_to_save.weight": old[f"{head}weight"].clone()},
    )
    assert (
        distance(oracle, [PROMPT], generate(start(folder, tmp_path), [None], [PROMPT])) < TOLERANCE
    )


def test_it_never_shares_a_server_with_other_tables(tiny, tmp_path):
    folder, base = tiny("llama", tie_word_embeddings=False)
    for seed, name in enumerate(("own", "rival")):
        make_adapter(tmp_path / name, base, seed, modules_to_save=BOTH)
    make_adapter(tmp_path / "plain", base)
    allowed = {"allow_adapters_from": (str(tmp_path),)}
    driver = start(folder, tmp_path / "own", **allowed)
    for name in ("rival", "plain"):
        with pytest.raises(RequestError, match="no other adapter fits"):
            generate(driver, [choose(tmp_path / name)], [PROMPT])
    with pytest.raises(RequestError, match=r"modules_to_save.*--adapter-id"):
        generate(start(folder, tmp_path / "plain", **allowed), [choose(tmp_path / "own")], [PROMPT])

    def faults(**flags):
        settings = Settings(model_id=str(folder), device="cpu", adapter_source="local", **flags)
        return [fault.code for fault in asyncio.run(examine(settings)).faults]

    own, plain = str(tmp_path / "own"), str(tmp_path / "plain")
    assert faults(adapter_id=own) == []
    assert faults(lora_adapters=(own,)) == ["adapter-unsupported"]
    assert faults(adapter_id=own, lora_adapters=(plain,)) == ["adapter-unsupported"]


def test_added_tokens_need_both_tables(tiny, tmp_path):
    folder, base = tiny("llama", tie_word_embeddings=False)
    make_adapter(tmp_path, resized(base, 3), modules_to_save=["embed_tokens"])
    with pytest.raises(Fault, match="save_embedding_layers=True"):
        prepare_load(folder, adapter_id=str(tmp_path), adapter_source="local", device="cpu")


def test_every_option_of_pefts_is_read_ignored_or_refused():
    from peft import LoraConfig

    known = peft_config._IGNORED_OPTIONS | peft_config._UNSUPPORTED_OPTIONS
    theirs = {field.name for field in dataclasses.fields(LoraConfig)}
    assert theirs <= known | set(peft_config.LoraConfig.__struct_fields__)
    assert theirs >= peft_config._UNSUPPORTED_OPTIONS


def test_a_key_that_peft_ignores_is_ignored_with_a_notice(tiny, tmp_path, caplog):
    from peft import PeftModel

    folder, base = tiny("llama", tie_word_embeddings=False)
    make_adapter(tmp_path, base)
    rewrite(tmp_path, unsloth_training_method="qlora")
    with pytest.warns(UserWarning, match="unsloth_training_method"):
        oracle = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path).eval()
    assert (
        distance(oracle, [PROMPT], generate(start(folder, tmp_path), [None], [PROMPT])) < TOLERANCE
    )
    assert caplog.text.count("'unsloth_training_method'") == 1


@pytest.mark.slow
def test_added_tokens_from_the_hub_on_two_shards(tiny_llama, tmp_path):
    base, adapter = load_oracle(tiny_llama), tmp_path / "adapter"
    tokenizer = Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))
    count = base.config.vocab_size - tokenizer.get_vocab_size() + 2
    tokenizer.add_tokens([f"<new{n}>" for n in range(count)])
    oracle = train(adapter, base, 2, modules_to_save=BOTH)
    tokenizer.save(str(adapter / "tokenizer.json"))
    text = f"Once upon <new{count - 1}> a time"
    ids = tokenizer.encode(text).ids
    assert max(ids) == base.config.vocab_size + 1
    flags = ["--adapter-id", "org/adapter", "--num-shard", 2, "--dtype", "float32"]
    with fake_hub() as hub:
        hub.add("org/adapter", adapter)
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": tmp_path / "cache", "HF_HUB_OFFLINE": None}
        with serve(tiny_llama, *flags, env=env) as server:
            tokens, logprobs = zip(*complete(server, text, 6), strict=True)
    expected = oracle_logprobs(oracle, [*ids, *tokens])[len(ids) - 1 : -1]
    assert (expected[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max() < TOLERANCE
