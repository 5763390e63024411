"""The names under which models and adapters keep their files."""

from typing import NamedTuple


class WeightNames(NamedTuple):
    """The names of the weight files, preferred format first. Each may be split, with an index."""

    safetensors: str
    pickle: str


MODEL = WeightNames("model.safetensors", "pytorch_model.bin")
ADAPTER = WeightNames("adapter_model.safetensors", "adapter_model.bin")

INDEX = ".index.json"
CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
