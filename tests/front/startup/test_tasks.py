"""`doctor` and `serve` agree on checkpoints that were not made to generate text."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.loading import prepare_load
from tests.support.tiny import make_tiny, tiny_model, write_tokenizer
from tests.support.tiny_encoders import SEQUENCE
from tgi_py.cli.doctor import examine
from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.fallback import auto_model_types

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 320}


def verdict(model_id):
    """The one fault that both `doctor` and `serve` find, or None if neither finds any."""
    report = asyncio.run(examine(Settings(model_id=str(model_id), device="cpu")))
    try:
        prepare_load(model_id, device="cpu")
    except Fault as fault:
        (finding,) = report.faults
        assert (finding.code, finding.found) == (fault.code, fault.problem)
        return str(fault)
    assert report.ok
    return None


def saved(folder, auto_class, config):
    getattr(transformers, auto_class).from_config(config).save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def with_pooling(folder):
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def task_of(folder):
    """What `doctor` and `serve` both say that the model does."""
    report = asyncio.run(examine(Settings(model_id=str(folder), device="cpu")))
    assert report.ok
    assert report.task == prepare_load(folder, device="cpu")[0].spec.task.describe()
    return report.task


@pytest.mark.parametrize("tied", [False, True])
def test_a_reward_model_scores_whatever_its_config_calls_it(tmp_path, tied):
    config = tiny_model("llama", tie_word_embeddings=tied, num_labels=1).config
    assert task_of(saved(tmp_path, SEQUENCE, config)).startswith("rerank: last_token pooling")
    assert task_of(edit_config(tmp_path, architectures=["LlamaForCausalLM"])).startswith("rerank: ")
    assert "a head of its own" in verdict(edit_config(tmp_path, architectures=["LlamaRewardModel"]))


def test_a_decoder_with_no_lm_head_only_embeds(tmp_path):
    tied = with_pooling(make_tiny(tmp_path / "tied", "qwen3", tie_word_embeddings=True))
    config = tiny_model("mistral", tie_word_embeddings=False).config
    for folder in (tied, saved(tmp_path / "headless", "AutoModel", config)):
        assert task_of(folder).startswith("embed: 64 dimensions, last_token pooling")


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForMaskedLM"])
def test_an_encoder_embeds(tmp_path, auto_class):
    config = transformers.BertConfig(intermediate_size=16, **SIZES)
    assert task_of(saved(tmp_path, auto_class, config)).startswith("embed: 16 dimensions, mean")


@pytest.mark.parametrize(
    ("family", "auto_class", "words"),
    [
        ("bert", "AutoModelForQuestionAnswering", "with a head of its own kind"),
        ("electra", "AutoModel", "is an encoder of no built-in family"),
        ("electra", SEQUENCE, "of no built-in family"),
    ],
)
def test_other_encoders_and_heads_are_refused(tmp_path, family, auto_class, words):
    config = transformers.AutoConfig.for_model(family, intermediate_size=16, **SIZES)
    assert words in verdict(saved(tmp_path, auto_class, config))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "clip", "vision_config": {}}, "is a vision model"),
        ({"model_type": "vit"}, "no text-generation class"),
        ({"model_type": "whisper", "is_encoder_decoder": True}, "no text-generation class"),
        ({"model_type": "nonesuch"}, "nor known to the installed transformers"),
    ],
)
def test_what_transformers_cannot_generate_with_is_refused(tmp_path, changes, words):
    assert words in verdict(edit_config(make_tiny(tmp_path), **changes))


def test_models_that_only_look_like_those_still_generate(tmp_path):
    config = tiny_model("gpt2").config
    assert task_of(saved(tmp_path / "bare", "AutoModel", config)) == "generate"  # as it is uploaded

    config = transformers.BertConfig(intermediate_size=16, is_decoder=True, **SIZES)
    assert verdict(saved(tmp_path / "decoder", "AutoModelForCausalLM", config)) is None

    policy = make_tiny(tmp_path / "policy", tie_word_embeddings=True)  # from TRL's PPO
    tensors = {name: t.clone() for name, t in load_file(policy / "model.safetensors").items()}
    save_file(tensors | {"v_head.summary.weight": torch.ones(1, 64)}, policy / "model.safetensors")
    assert task_of(policy) == "generate"

    mislabelled = make_tiny(tmp_path / "mislabelled", tie_word_embeddings=False)
    edit_config(mislabelled, architectures=["LlamaForSequenceClassification"])
    assert task_of(mislabelled) == "generate"
    assert task_of(with_pooling(mislabelled)).startswith("embed, and generate: ")


def test_a_damaged_gguf_file_is_refused_in_one_sentence_however_it_is_named(tmp_path):
    path = tmp_path / "gguf/model-Q4_K_M.gguf"
    path.parent.mkdir()
    path.write_bytes(b"GGUF\3\0\0\0" + bytes(range(256)))
    renamed = make_tiny(tmp_path / "renamed")
    (renamed / "model.safetensors").write_bytes(path.read_bytes())
    for model_id in (path, path.parent, f"{path.parent}:Q4_K_M"):
        assert "is damaged: its header claims" in verdict(model_id)
    assert "is a GGUF file" in verdict(renamed)


@pytest.mark.parametrize("task", ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM"])
def test_transformers_tables_are_read_as_it_has_them(task):
    from transformers.models.auto import modeling_auto

    expected = set(getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES"))
    assert auto_model_types(Path(transformers.__file__).parent, task) == expected
