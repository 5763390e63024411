"""The text models of Qwen2-VL, Qwen2.5-VL and Qwen3-VL. `specs.vision` has their towers."""

from tgi_py.specs.config import Config
from tgi_py.specs.families.llama_like import qwen2, qwen3, qwen3_moe
from tgi_py.specs.spec import DecoderSpec


def qwen2_vl(config: Config) -> DecoderSpec:
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_window_layers": 80}
    return qwen2(_text(config).with_defaults(**defaults))


def qwen3_vl(config: Config) -> DecoderSpec:
    return qwen3(_text(config).with_defaults(rope_theta=5e5))


def qwen3_vl_moe(config: Config) -> DecoderSpec:
    return qwen3_moe(_text(config).with_defaults(rope_theta=5e5).with_values(norm_topk_prob=True))


def _text(config: Config) -> Config:
    """M-RoPE gives a token three positions. For text they are equal, which is plain RoPE."""
    text = config.text_model()
    for key in ("rope_scaling", "rope_parameters"):
        options = text.section(key).values
        if options.get("rope_type", options.get("type")) == "mrope":
            text = text.with_values(**{key: {**options, "rope_type": "default"}})
    return text
