"""Decides the dtypes of the weights, the activations and the KV cache.

The front's memory estimate and the shard both call `choose_dtypes`, so they cannot disagree.
A dtype is given by its name in torch, which this module does not import.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tgi_py.settings import Settings
from tgi_py.system.devices import OLDEST_CAPABILITY, Gpu

FLOAT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
# By the value of `--kv-cache-dtype`.
KV_CACHE_DTYPES = {"fp8_e4m3fn": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "int8": "int8"}


@dataclass(frozen=True, slots=True)
class ModelDtypes:
    """The dtypes that a model is served in."""

    weights: str  # of the matrices that are not quantised
    activations: str
    kv_cache: str
    reason: str  # why the activations have their dtype, for the log


def dominant_dtype(tensors: Iterable[tuple[str, Sequence[int]]]) -> str:
    """The float dtype that most of a checkpoint's values have, from each tensor's dtype and shape.

    It is counted because config.json is often wrong about it.
    """
    num_values = Counter[str]()
    for dtype, shape in tensors:
        if dtype in FLOAT_BYTES:
            num_values[dtype] += math.prod(shape)
    return max(num_values, key=num_values.__getitem__, default="float16")


def choose_dtypes(
    settings: Settings, stored_dtype: str, gpu: Gpu | None = None, *, fallback: bool = False
) -> ModelDtypes:
    """The dtypes on `gpu`, or on the CPU. `fallback` is for a model that transformers runs."""
    if gpu:
        activations, reason = _gpu_activations(settings, stored_dtype, gpu)
        return ModelDtypes(activations, activations, _kv_cache(settings, activations), reason)
    # Our CPU kernels widen weights as they read them. transformers computes in the weights' dtype.
    weights = settings.dtype or ("float32" if fallback else stored_dtype)
    if settings.dtype == "float32":
        kv_cache = "float32"
    else:
        kv_cache = "int16" if settings.kernels == "auto" and not fallback else "float16"
    return ModelDtypes(weights, "float32", _kv_cache(settings, kv_cache), "always, on a CPU")


def _gpu_activations(settings: Settings, stored_dtype: str, gpu: Gpu) -> tuple[str, str]:
    if settings.dtype:
        return settings.dtype, "as --dtype asks"
    if gpu.capability < OLDEST_CAPABILITY:
        return "float16", "this GPU has no bfloat16"
    if stored_dtype in ("float16", "bfloat16"):
        return stored_dtype, "as the checkpoint has"
    return "float16", "the default; --dtype bfloat16 has more range"


def _kv_cache(settings: Settings, default: str) -> str:
    return KV_CACHE_DTYPES.get(settings.kv_cache_dtype or "auto", default)
