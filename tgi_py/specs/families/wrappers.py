"""Multimodal wrappers whose text model may be of any family."""

from tgi_py.specs.config import Config

# By `model_type`, each with its default text model.
WRAPPERS = {
    "idefics3": "llama",
    "smolvlm": "llama",
    "llava": "llama",
    "llava_next": "llama",
    "paligemma": "gemma",
    "mistral3": "mistral",
}

# transformers 4 left out of a nested config each key that had its class's default value.
_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip
_DEFAULTS = {
    "llama": (32000, 4096, 11008, 32, 32, None, 2048),
    "mistral": (32000, 4096, 14336, 32, 32, 8, 131072),
    "qwen2": (151936, 4096, 22016, 32, 32, 32, 32768),
    "gemma": (256000, 3072, 24576, 28, 16, 16, 8192),
    "gemma2": (256000, 2304, 9216, 26, 8, 4, 8192),
}


def text_config(wrapper: str, config: Config) -> Config:
    """The config of a wrapper's text model, with its `model_type` and the sizes that it omits."""
    if config.has("text_config"):
        text = config.text_model().with_defaults(model_type=WRAPPERS[wrapper])
    else:  # LLaVA's own uploads have the text model's keys at the top
        text = config.with_values(model_type=WRAPPERS[wrapper])
    if wrapper == "paligemma":  # its prompt sees ahead, as `VisionSpec.span_attention` says
        text = text.with_values(use_bidirectional_attention=None)
    sizes = _DEFAULTS.get(str(text.values["model_type"]), ())
    return text.with_defaults(**dict(zip(_KEYS, sizes, strict=False)))
