"""The table of vision families, and the way from a model's files to its `VisionSpec`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from tgi_py.specs.config import Config
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.vision import clip, gemma4, llava, qwen
from tgi_py.specs.vision.common import Upload
from tgi_py.specs.vision.spec import VisionSpec

# By the wrapper's `model_type`.
VISION_FAMILIES: dict[str, Callable[[Upload], VisionSpec]] = {
    "idefics3": clip.idefics3,
    "smolvlm": clip.idefics3,
    "qwen2_vl": qwen.qwen2_vl,
    "qwen2_5_vl": qwen.qwen2_5_vl,
    "qwen3_vl": qwen.qwen3_vl,
    "qwen3_vl_moe": qwen.qwen3_vl,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
    "gemma3": clip.gemma3,
    "gemma4": gemma4.gemma4,
    "gemma4_unified": gemma4.gemma4_unified,
    "llava": llava.llava,
    "llava_next": llava.llava_next,
    "paligemma": clip.paligemma,
    "mistral3": llava.mistral3,
}

# The defaults of transformers' image processors: each channel's mean and standard deviation.
_CLIP_STATISTICS = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_HALF_STATISTICS = [0.5] * 3, [0.5] * 3
_HALF_PROCESSORS = ("Idefics3", "SmolVLM", "Gemma3", "Siglip")


def has_tower(config: Mapping[str, Any], text: DecoderSpec) -> bool:
    return text.family in VISION_FAMILIES and config.get("vision_config") is not None


def read_vision(
    config: Mapping[str, Any],
    processor: Mapping[str, Any],
    text: DecoderSpec,
    tensors: Collection[str] = (),
) -> VisionSpec:
    """The spec of the tower that a config describes, with the names that `tensors` use."""
    options = Config(processor, file="the image processor's config")
    spec = VISION_FAMILIES[text.family](Upload(Config(config), options, text, tensors))
    spec = _with_normalization(spec, options)
    if spec.image_size is None:  # an image's tokens must fit in the context
        spec = replace(spec, max_patches=min(spec.max_patches, text.max_length * spec.merge**2))
    return spec


def _with_normalization(spec: VisionSpec, processor: Config) -> VisionSpec:
    factor = (
        processor.number("rescale_factor", 1 / 255) if processor.flag("do_rescale", True) else 1
    )
    means, deviations = [0.0] * 3, [1.0] * 3
    if not spec.family.startswith("gemma4"):
        by_family = "Siglip" if spec.family in ("idefics3", "gemma3", "paligemma") else ""
        kind = str(processor.values.get("image_processor_type", by_family))
        means, deviations = (
            _HALF_STATISTICS if kind.startswith(_HALF_PROCESSORS) else _CLIP_STATISTICS
        )
    if processor.flag("do_normalize", not spec.family.startswith("gemma4")):
        means = _by_channel(processor, "image_mean", means)
        deviations = _by_channel(processor, "image_std", deviations)
        if min(deviations) <= 0:
            raise processor.bad("image_std", "3 numbers above 0")
    else:
        means, deviations = [0.0] * 3, [1.0] * 3
    scale = [factor / deviation for deviation in deviations]
    shift = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
    if spec.family == "gemma4":  # its tower itself takes [0, 1] to [-1, 1]
        scale, shift = [2 * each for each in scale], [2 * each - 1 for each in shift]
    return replace(spec, pixel_scale=tuple(scale), pixel_shift=tuple(shift))


def _by_channel(processor: Config, key: str, default: list[float]) -> list[float]:
    value = processor.values[key] if processor.has(key) else default
    values = value if isinstance(value, list) else [value] * 3
    if len(values) != 3 or not all(type(v) in (int, float) and abs(v) < 1e6 for v in values):
        raise processor.bad(key, "3 numbers")
    return values
