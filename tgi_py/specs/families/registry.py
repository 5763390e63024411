"""The table of built-in model families, and the way from a config to its spec."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tgi_py.errors import Fault
from tgi_py.settings import Settings
from tgi_py.specs.config import Config
from tgi_py.specs.families import (
    attention_variants,
    gemma4,
    gpt_like,
    latent,
    llama_like,
    mixtures,
    own_code,
    qwen_vl,
    recurrent,
)
from tgi_py.specs.families.encoders import ENCODERS, with_causality
from tgi_py.specs.families.wrappers import WRAPPERS, text_config
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.quantization import quant_scheme_of
from tgi_py.specs.spec import DecoderSpec

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], DecoderSpec]] = {
    "llama": llama_like.llama,
    "mistral": llama_like.mistral,
    "mixtral": llama_like.mixtral,
    "qwen2": llama_like.qwen2,
    "qwen2_moe": llama_like.qwen2_moe,
    "qwen3": llama_like.qwen3,
    "qwen3_moe": llama_like.qwen3_moe,
    "gemma": llama_like.gemma,
    "gemma2": llama_like.gemma2,
    "gemma3_text": llama_like.gemma3,
    "gemma3": llama_like.gemma3,
    "phi": llama_like.phi,
    "phi3": llama_like.phi3,
    "granite": llama_like.granite,
    "granitemoe": llama_like.granite_moe,
    "cohere": llama_like.cohere,
    "cohere2": llama_like.cohere2,
    "starcoder2": llama_like.starcoder2,
    "qwen3_5": recurrent.qwen3_5,
    "qwen3_5_text": recurrent.qwen3_5,
    "qwen3_5_moe": recurrent.qwen3_5_moe,
    "qwen3_5_moe_text": recurrent.qwen3_5_moe,
    "qwen3_next": recurrent.qwen3_next,
    "nemotron_h": recurrent.nemotron_h,
    "granitemoehybrid": recurrent.granite_hybrid,
    "lfm2": recurrent.lfm2,
    "lfm2_moe": recurrent.lfm2_moe,
    "mamba": recurrent.mamba,
    "falcon_mamba": recurrent.falcon_mamba,
    "mamba2": recurrent.mamba2,
    "gemma4_text": gemma4.gemma4,
    "gemma4": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
    "gemma4_unified": gemma4.gemma4_unified,
    "gpt_oss": attention_variants.gpt_oss,
    "olmo2": attention_variants.olmo2,
    "olmo3": attention_variants.olmo3,
    "minimax_m2": attention_variants.minimax_m2,
    "smollm3": attention_variants.smollm3,
    "ministral3": attention_variants.ministral3,
    "llama4_text": attention_variants.llama4,
    "llama4": attention_variants.llama4,
    "deepseek_v2": latent.deepseek_v2,
    "deepseek_v3": latent.deepseek_v3,
    "kimi_k2": latent.deepseek_v3,
    "kimi_k25": latent.deepseek_v3,
    "glm4_moe_lite": latent.glm4_moe_lite,
    "minicpm3": latent.minicpm3,
    "falcon": gpt_like.falcon,
    "gpt_bigcode": gpt_like.gpt_bigcode,
    "gpt2": gpt_like.gpt2,
    "gpt_neox": gpt_like.gpt_neox,
    "gptj": gpt_like.gptj,
    "opt": gpt_like.opt,
    "bloom": gpt_like.bloom,
    "mpt": gpt_like.mpt,
    "glm4_moe": mixtures.glm4_moe,
    "dbrx": mixtures.dbrx,
    "phimoe": mixtures.phimoe,
    "qwen2_vl": qwen_vl.qwen2_vl,
    "qwen2_5_vl": qwen_vl.qwen2_vl,
    "qwen3_vl": qwen_vl.qwen3_vl,
    "qwen3_vl_moe": qwen_vl.qwen3_vl_moe,
    "baichuan": own_code.baichuan,
    "qwen": own_code.qwen,
    "solar": own_code.solar,
    # The model types of early uploads, which came with their own modelling code.
    "RefinedWeb": gpt_like.falcon,
    "RefinedWebModel": gpt_like.falcon,
    "phi-msft": gpt_like.phi_msft,
}


def spec_from_config(config: Mapping[str, Any], settings: Settings) -> DecoderSpec | None:
    """The spec that a config and the flags describe. None if only transformers can run it."""
    family = text_family = model_type(config)
    values = Config(config)
    if family in WRAPPERS:
        values = text_config(family, values)
        text_family = model_type(values.values)
    is_encoder = family in ENCODERS and not values.flag("is_decoder")
    if text_family not in FAMILIES and not is_encoder:
        return None
    scaling = _rope_scaling_from_flags(settings)
    build = ENCODERS[family] if is_encoder else FAMILIES[text_family]
    spec = build(values.with_values(rope_scaling=scaling) if scaling else values)
    if not is_encoder:
        spec = with_causality(spec, values)
    if scaling and not spec.ropes:
        raise Fault(
            "bad-rope-flags",
            f"This {family} model has no rotary embedding to scale",
            "leave out --rope-scaling and --rope-factor",
        )
    if scaling:
        spec = replace(spec, max_length=max(rope.max_length for rope in spec.ropes))
    # Neither ALiBi nor a model without attention has a last position.
    if not spec.ropes and all(attention.slopes for attention in spec.every(Attention)):
        spec = replace(spec, max_length=max(spec.max_length, settings.max_total_tokens or 0))
    return replace(spec, family=family, scheme=quant_scheme_of(config, settings))


def model_type(config: Mapping[str, Any]) -> str:
    """The config's `model_type`, or else the family that its `architectures` names."""
    declared = config.get("model_type")
    if isinstance(declared, str) and declared:
        return _find_family(declared) or declared
    classes = config.get("architectures")
    for name in classes if isinstance(classes, list) else ():
        if family := _find_family(re.sub("(ForCausalLM|LMHeadModel)$", "", str(name))):
            return family
    if "ssm_cfg" in config:  # as the `mamba_ssm` package saves it
        return "mamba"
    raise Config({}).bad("model_type", 'the name of its family, such as "llama"')


def _find_family(name: str) -> str | None:
    def normalize(text: str) -> str:
        return text.lower().replace("_", "")

    return next((family for family in FAMILIES if normalize(family) == normalize(name)), None)


def _rope_scaling_from_flags(settings: Settings) -> dict[str, Any] | None:
    """The flags replace the config's scaling. As in TGI, a factor alone means linear."""
    if settings.rope_scaling is None and settings.rope_factor is None:
        return None
    factor = 1.0 if settings.rope_factor is None else settings.rope_factor
    if not 1 <= factor < math.inf:
        raise Fault("bad-rope-flags", f"--rope-factor is {factor}", "pass a factor of 1 or more")
    return {"rope_type": settings.rope_scaling or "linear", "factor": factor}
