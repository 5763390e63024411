"""The names under which models and adapters keep their files."""

from typing import NamedTuple


class Kind(NamedTuple):
    """Weight files in the order of preference. Each may be split, with an index."""

    safetensors: str
    pickle: str


MODEL = Kind("model.safetensors", "pytorch_model.bin")
ADAPTER = Kind("adapter_model.safetensors", "adapter_model.bin")

INDEX = ".index.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
# The first of these sets that is whole is used.
VOCABULARIES = (("tokenizer.json",), ("tokenizer.model",), ("vocab.json", "merges.txt"))
OPTIONAL = (
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
WELL_KNOWN = (
    CONFIG,
    ADAPTER_CONFIG,
    *(name for names in VOCABULARIES for name in names),
    *OPTIONAL,
    *ADAPTER,
    *MODEL,
    *(name + INDEX for name in MODEL),
)
