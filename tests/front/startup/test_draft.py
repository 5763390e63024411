"""What --draft-model may name, and what is said when it cannot draft."""

import json

import pytest

from tests.models.compare import resaved
from tests.support.loading import prepare_load
from tgi_py.errors import Fault
from tgi_py.front.startup import memory_check


def resolve(folder, draft, **flags):
    return prepare_load(folder, draft_model=str(draft), speculate=None, device="cpu", **flags)[0]


def with_swapped_tokens(source, folder, count):
    resaved(source, folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    names = list(vocab)[10 : 10 + count]
    vocab |= zip(names, [vocab[name] for name in reversed(names)], strict=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_a_few_tokens_may_differ_but_not_the_tokenizer(tiny_llama, tmp_path):
    assert resolve(tiny_llama, with_swapped_tokens(tiny_llama, tmp_path / "few", 4)).draft_spec
    with pytest.raises(Fault, match=r"has another tokenizer than .*: its token \d+ is "):
        resolve(tiny_llama, with_swapped_tokens(tiny_llama, tmp_path / "many", 100))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "is a t5 model, which cannot draft"),
        ({"hidden_size": 128}, "--draft-model: The weights do not fit config.json"),
        ({"hidden_size": "wide"}, "--draft-model: .*hidden_size"),
    ],
)
def test_a_fault_says_that_it_is_the_draft_models(tiny_llama, tmp_path, config, message):
    with pytest.raises(Fault, match=message):
        resolve(tiny_llama, resaved(tiny_llama, tmp_path, config))


def test_a_missing_folder(tiny_llama, tmp_path):
    with pytest.raises(Fault, match=r"--draft-model: .*absent"):
        resolve(tiny_llama, tmp_path / "absent")


def test_a_remedy_names_the_draft_models_flags(tiny_llama, tmp_path):
    with pytest.raises(Fault, match="any branch in --draft-revision"):
        resolve(tiny_llama, tmp_path / "absent")
    for name in ("tiny-Q4_0.gguf", "tiny-Q8_0.gguf"):
        (tmp_path / name).touch()
    with pytest.raises(Fault, match="end --draft-model with :Q4_0"):
        resolve(tiny_llama, tmp_path)


def test_the_targets_flags_do_not_apply_to_it(tiny_llama):
    load = resolve(tiny_llama, tiny_llama, quantize="int4", rope_factor=2.0, draft_quantize="none")
    assert (load.spec.scheme.name, load.draft_spec.scheme) == ("int4", None)
    assert load.spec.max_length == 2 * load.draft_spec.max_length


def test_a_model_that_verifies_no_drafts_gets_a_notice(tiny_llama, caplog):
    load = resolve(tiny_llama, tiny_llama, model_impl="transformers")
    assert not (load.draft_spec or load.draft_checkpoint)
    assert "--draft-model has no effect: the model runs through transformers" in caplog.text


def test_it_contradicts_turning_speculation_off(tiny_llama):
    with pytest.raises(Fault, match="--draft-model contradicts --speculate 0"):
        prepare_load(tiny_llama, draft_model=str(tiny_llama), speculate=0)


def test_it_counts_towards_memory(tiny_llama, monkeypatch):
    size = (tiny_llama / "model.safetensors").stat().st_size
    available = memory_check._WORKING_BYTES + 2 * size
    monkeypatch.setattr(memory_check, "available_memory", lambda: available)
    with pytest.raises(Fault, match="it would fit with no --draft-model"):
        resolve(tiny_llama, tiny_llama, dtype="float32")
