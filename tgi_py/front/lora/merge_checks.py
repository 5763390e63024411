"""Checks a request's `merged_adapters`, before the shards are asked to merge them."""

import math

from tgi_py.errors import InvalidRequest
from tgi_py.front.lora.fetcher import LoraVersion
from tgi_py.protocol.request import LoraRequest

_STRATEGIES = ("linear", "ties", "dare_linear", "dare_ties")


def check_merge_options(request: LoraRequest) -> None:
    if (merge := request.merge) is None:
        return
    if len(merge.weights) != len(request.ids) or not all(map(math.isfinite, merge.weights)):
        raise _bad_merge("needs one finite number in `weights` for each id")
    if merge.strategy not in _STRATEGIES:
        raise _bad_merge(f"has the merge_strategy {merge.strategy!r}, not one of {_STRATEGIES}")
    if merge.majority_sign_method not in ("total", "frequency"):
        raise _bad_merge("needs a majority_sign_method of total or frequency")
    if merge.strategy != "linear" and not 0 < merge.density <= 1:
        raise _bad_merge(f"needs a density above 0 and at most 1 for {merge.strategy}")


def check_merge_members(names: tuple[str, ...], versions: list[LoraVersion]) -> None:
    """Adapters can be merged only if they are plain LoRA, with equal ranks in each module."""
    ranks: dict[str, int] = {}
    for name, version in zip(names, versions, strict=True):
        for key, target in version.targets.items():
            if not target.a or target.magnitude or target.bias or target.b_bias or target.weight:
                raise _bad_merge(f"takes plain LoRA only, and {name!r} has more for {key}")
            if ranks.setdefault(key, target.a.shape[0]) != target.a.shape[0]:
                raise _bad_merge(f"needs adapters of one rank, and {name!r} differs at {key}")


def _bad_merge(problem: str) -> InvalidRequest:
    return InvalidRequest(f"`merged_adapters` {problem}", field="merged_adapters")
