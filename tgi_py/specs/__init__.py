"""From a model's config to its spec, the tensors that it needs, and the memory that they take."""

from tgi_py.specs.fallback import check_fallback
from tgi_py.specs.families.registry import FAMILIES, describe
from tgi_py.specs.memory import Estimate, estimate
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import Match, match

__all__ = [
    "FAMILIES",
    "DecoderSpec",
    "Estimate",
    "Match",
    "check_fallback",
    "describe",
    "estimate",
    "match",
]
