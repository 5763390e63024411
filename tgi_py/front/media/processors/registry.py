"""Chooses and configures the image processor of a model."""

from collections.abc import Collection

from tgi_py.errors import Fault
from tgi_py.front.media.processors import gemma, idefics, llama, llava, pixtral, qwen
from tgi_py.front.media.processors.base import ImageProcessor, ModelFacts, UnusableConfig

# By `VisionSpec.family`
_NATIVE: dict[str, type[ImageProcessor]] = {
    "idefics3": idefics.Idefics3Processor,
    "qwen2_vl": qwen.QwenProcessor,
    "qwen2_5_vl": qwen.QwenProcessor,
    "qwen3_vl": qwen.QwenProcessor,
    "gemma3": gemma.Gemma3Processor,
    "gemma4": gemma.Gemma4Processor,
    "gemma4_unified": gemma.Gemma4Processor,
    "paligemma": gemma.PaliGemmaProcessor,
    "llava": llava.LlavaProcessor,
    "llava_next": llava.LlavaNextProcessor,
    "mistral3": pixtral.PixtralProcessor,
    "pixtral": pixtral.PixtralProcessor,
}
# By `model_type`, for the models that see only if transformers runs them
_THROUGH_TRANSFORMERS: dict[str, type[ImageProcessor]] = {
    "idefics": idefics.IdeficsProcessor,
    "idefics2": idefics.Idefics2Processor,
    "mllama": llama.MllamaProcessor,
    "llama4": llama.Llama4Processor,
}
TEXT_ONLY = "this model takes only text"


def processor_type(
    family: str | None, model_type: str, is_native: bool
) -> type[ImageProcessor] | str:
    """The processor of a model with a vision tower of `family`, or else why it takes no images."""
    if family:
        return _NATIVE[family]
    if model_type not in _THROUGH_TRANSFORMERS:
        return TEXT_ONLY
    if is_native:
        return "this model takes images only under --model-impl transformers"
    return _THROUGH_TRANSFORMERS[model_type]


def make_processor(
    kind: type[ImageProcessor], model: ModelFacts, overridden: Collection[str]
) -> ImageProcessor:
    """`overridden` names the options that a flag has set. Raises `UnusableConfig` or `Fault`."""
    if not model.options:
        raise UnusableConfig("its files lack preprocessor_config.json")
    remedy = f"this model's processor takes {', '.join(kind.defaults)}"
    if unknown := sorted(set(overridden) - kind.defaults.keys()):
        raise Fault("bad-flag", f"--image-processor-kwargs cannot set {', '.join(unknown)}", remedy)
    try:
        return kind(model)
    except UnusableConfig as error:
        if not overridden:
            raise
        raise Fault("bad-flag", f"With --image-processor-kwargs, {error}", remedy) from None
