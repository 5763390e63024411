"""Towers as they are published: names, types, quantisation, and parts that are missing."""

import asyncio
import json
import re

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from tests.models.compare import FLAGS, TOLERANCE, error_of, resaved
from tests.models.test_quantised import GPTQ, random_gptq
from tests.models.vision.test_towers import assert_matches, tower_of
from tests.support.loading import load_on, prepare_load
from tests.support.tiny_vision import TINY, make_tiny_vision, oracle_features, random_pixels
from tgi_py.cli.doctor import examine
from tgi_py.front.lora.peft_config import read_config
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.front.startup import memory_check
from tgi_py.protocol.lora_payload import TensorLocation
from tgi_py.settings import Settings
from tgi_py.specs import choose_dtypes
from tgi_py.specs.memory import tower_bytes


def encoded(folder, name, **flags):
    return tower_of(folder, **flags).encode(random_pixels(name)).finish()


@pytest.mark.parametrize(
    "name", ["llava_next", "gemma3", "paligemma", "mistral3", "qwen2_5_vl", "gemma4_unified"]
)
def test_under_the_names_that_transformers_has_in_memory(tiny_vision, tmp_path, caplog, name):
    """`save_pretrained` reverts them to the first uploads' names, and other trainers do not."""
    folder, oracle = tiny_vision(name)
    tensors = {key: tensor.clone() for key, tensor in oracle.state_dict().items()}
    assert tensors.keys() != load_file(folder / "model.safetensors").keys()
    renamed = resaved(folder, tmp_path, tensors=lambda _: tensors)
    assert torch.equal(encoded(renamed, name), encoded(folder, name))
    assert "no use for" not in caplog.text


@pytest.mark.parametrize("name", ["llava", "gemma3"])
def test_under_transformers_4s_names(tiny_vision, tmp_path, name):
    def rename(tensors):
        inner = r"^vision_tower\.(vision_model\.)?"
        return {re.sub(inner, "vision_tower.vision_model.", k): v for k, v in tensors.items()}

    folder = tiny_vision(name)[0]
    renamed = resaved(folder, tmp_path, tensors=rename)
    assert torch.equal(encoded(renamed, name), encoded(folder, name))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_clipped"])
def test_stored_in_bfloat16(tmp_path, name):
    folder, _ = make_tiny_vision(tmp_path, name, torch.bfloat16)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    rows = encoded(folder, name, kernels="auto", dtype=None)
    expected = oracle_features(oracle, name, random_pixels(name))
    assert_matches(encoded(folder, name, kernels="auto"), expected)
    # Without --dtype float32, an x86 CPU multiplies in 16 bits.
    assert ((rows - expected).norm(dim=1) / expected.norm(dim=1)).max() < 5e-3


def test_quantize_leaves_the_tower_as_it_is(tiny_vision):
    folder = tiny_vision("llava")[0]
    assert torch.equal(encoded(folder, "llava", quantize="int4"), encoded(folder, "llava"))


@pytest.mark.parametrize("tower_too", [False, True])
def test_a_gptq_checkpoint(tmp_path, tower_too):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    source, _ = make_tiny_vision(tmp_path / "source", "llava", tower=sizes)
    dense = load_file(source / "model.safetensors")

    def quantize(tensors):
        for key, weight in list(tensors.items()):
            is_text = key.startswith("language_model.")
            if weight.dim() == 2 and re.search("layers|linear_", key) and (is_text or tower_too):
                module = key.removesuffix(".weight")
                stored, values = random_gptq(module, *tensors.pop(key).shape)
                tensors |= {f"{module}.{suffix}": each for suffix, each in stored.items()}
                dense[key] = values.T.contiguous()
        return tensors

    folder = resaved(source, tmp_path / "gptq", {"quantization_config": GPTQ}, tensors=quantize)
    twin = resaved(source, tmp_path / "dense", tensors=lambda _: dense)
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(twin)
    tower, pixels = tower_of(folder, "auto"), random_pixels("llava")
    assert (tower.spec.scheme is not None) == tower_too
    assert_matches(tower.encode(pixels).finish(), oracle_features(oracle, "llava", pixels))


def test_transformers_5s_processor_file_is_preferred(tiny_vision, tmp_path):
    folder = resaved(tiny_vision("gemma3")[0], tmp_path)
    own = {"image_mean": [0.0, 0.5, 1.0], "image_std": 0.25, "rescale_factor": 0.01}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": own}))
    vision = prepare_load(folder)[0].spec.vision
    assert vision.pixel_scale == pytest.approx([0.04] * 3)
    assert vision.pixel_shift == pytest.approx([0, -2, -4])


def without_tower(source, folder):
    resaved(source, folder, tensors=lambda all: {k: v for k, v in all.items() if "vision" not in k})


def without_processor(source, folder):
    (resaved(source, folder) / "preprocessor_config.json").unlink()


def with_bad_processor(source, folder):
    (resaved(source, folder) / "preprocessor_config.json").write_text('{"image_std": [1, 0, 1]}')


def with_other_tower(source, folder):
    resaved(source, folder, {"vision_config": TINY["gemma3"].tower | {"intermediate_size": 8}})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_tower, "lacks tensors of the vision tower"),
        (without_processor, "no image processor's config"),
        (with_bad_processor, "the image processor's config has `image_std`"),
        (with_other_tower, r"fc1\.weight is \[80, 48\], not \[8, 48\]"),
    ],
)
def test_text_is_served_if_the_tower_cannot_run(tiny_vision, tmp_path, caplog, damage, reason):
    source, oracle = tiny_vision("gemma3")
    damage(source, tmp_path)
    assert prepare_load(tmp_path)[0].spec.vision is None
    assert re.search(f"Only text is served.*{reason}", caplog.text)
    assert error_of(tmp_path, oracle) < TOLERANCE


def test_llavas_own_format_is_read_as_its_text_model(tiny, tmp_path, caplog):
    source, oracle = tiny("llama", rms_norm_eps=0.01)
    folder = resaved(source, tmp_path, {"model_type": "llava", "mm_vision_tower": "openai/clip"})
    assert error_of(folder, oracle) < TOLERANCE
    assert "Only text is served. This is LLaVA's own format" in caplog.text


def test_an_adapter_with_weights_for_the_tower_gets_a_warning(tiny_vision, caplog):
    def tensors(module, inputs, outputs):
        shapes = {"lora_A": (2, inputs), "lora_B": (outputs, 2)}
        return {
            f"base_model.model.{module}.self_attn.q_proj.{key}.weight": TensorLocation(
                dtype="float32", shape=shape, offset=0
            )
            for key, shape in shapes.items()
        }

    targets = LoraTargets(prepare_load(tiny_vision("llava")[0])[0].spec, max_rank=8)
    config = read_config({"peft_type": "LORA", "r": 2, "target_modules": ["q_proj"]})
    text = tensors("model.language_model.layers.0", 64, 64)
    alone = targets.targets(config, text)
    assert "vision tower" not in caplog.text
    both = text | tensors("model.vision_tower.encoder.layers.0", 48, 48)
    assert targets.targets(config, both) == alone
    assert "weights for the vision tower are not applied" in caplog.text


def test_max_images_0_loads_no_tower(tiny_vision, caplog):
    assert tower_of(tiny_vision("gemma3")[0], max_images=0) is None
    assert "Only text" not in caplog.text


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma4_clipped", "llava_next"])
def test_the_estimate_is_what_the_tower_takes(tiny_vision, name):
    load, _ = prepare_load(tiny_vision(name)[0], **FLAGS, kernels="reference")
    tower, dtypes = load_on(load, None).tower, choose_dtypes(load.settings, "float32", None)
    assert tower_bytes(tower.spec, dtypes, False) == tower.weight_bytes + tower.working_bytes


def test_doctor_counts_the_tower_and_drops_one_that_does_not_fit(tiny_vision, monkeypatch):
    def report(**flags):
        settings = Settings(model_id=str(tiny_vision("gemma3")[0]), device="cpu", **flags)
        return asyncio.run(examine(settings))

    whole, text = report(), report(max_images=0)
    assert whole.memory_needed - text.memory_needed == whole.vision_tower_bytes > 0
    monkeypatch.setattr(memory_check, "available_memory", lambda: whole.memory_needed - 1)
    tight = report()
    assert tight.ok and tight.memory_needed == text.memory_needed
    assert any("Only text is served" in warning for warning in tight.warnings)


def test_rank_0_of_several_holds_the_whole_tower(tiny_vision):
    folder = tiny_vision("qwen2_5_vl")[0]
    load, _ = prepare_load(folder, **FLAGS, kernels="reference")
    first, second = (load_on(replace(load, rank=rank, world_size=2), None) for rank in (0, 1))
    rows = first.tower.encode(random_pixels("qwen2_5_vl")).finish()
    assert torch.equal(rows, encoded(folder, "qwen2_5_vl")) and second.tower is None
