"""From a model's config to its spec, the tensors that it needs, and the memory that they take."""

from tgi_py.families.catalogue import FAMILIES, describe
from tgi_py.families.fallback import check_fallback
from tgi_py.families.memory import Estimate, estimate
from tgi_py.families.spec import DecoderSpec
from tgi_py.families.tensors import Match, match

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
