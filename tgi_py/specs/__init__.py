"""From a model's config to its spec, the tensors that it needs, and the memory that they take."""

from tgi_py.specs.dtypes import ModelDtypes, choose_dtypes
from tgi_py.specs.fallback import check_fallback
from tgi_py.specs.families.registry import FAMILIES, spec_from_config
from tgi_py.specs.memory import ModelMemory, estimate_memory
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import TensorMatch, match_tensors

__all__ = [
    "FAMILIES",
    "DecoderSpec",
    "ModelDtypes",
    "ModelMemory",
    "TensorMatch",
    "check_fallback",
    "choose_dtypes",
    "estimate_memory",
    "match_tensors",
    "spec_from_config",
]
