"""Refuses a checkpoint that was not trained to generate text, before any of it is downloaded.

A reward model or an embedder with tied weights has every tensor that generation needs, and would
write nonsense.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from tgi_py.errors import Fault
from tgi_py.specs.families.registry import model_type

log = logging.getLogger(__name__)

_SCORER_CLASS = re.compile(
    r"(Classification|RewardModel|ForReward\w*|ForScore|ForQuestionAnswering|ForMultipleChoice)$"
)
_SCORER_TENSOR = re.compile(r"(^|\.)(score|classifier|qa_outputs|regression_layer)\.")
_HEAD_TENSOR = re.compile(r"(^|\.)(lm_head|embed_out)\.")
_EMBEDDER = "an embedding model"


def not_generative(config: Mapping[str, Any], kind: str) -> Fault:
    return Fault(
        "not-generative",
        f"This {model_class(config) or model_type(config)} checkpoint is {kind}, "
        "and only models that generate text are served",
        "pass a text-generation model as --model-id",
    )


def model_class(config: Mapping[str, Any]) -> str:
    """The first of the config's `architectures`, or nothing."""
    classes = config.get("architectures")
    return str(classes[0])[:100] if isinstance(classes, list) and classes else ""


def check_task(config: Mapping[str, Any], tensors: Collection[str], *, has_pooling: bool) -> None:
    """Raises `Fault` for a reward model, a classifier or an embedder.

    The tensors decide, since `architectures` is often left over from another stage of training.
    `has_pooling` says that the repository has sentence-transformers' pooling module.
    """
    name, has_head = model_class(config), any(map(_HEAD_TENSOR.search, tensors))
    has_scores = any(map(_SCORER_TENSOR.match, tensors))
    if _SCORER_CLASS.search(name):
        has_scores = any(map(_SCORER_TENSOR.search, tensors)) or any("v_head" in t for t in tensors)
    if has_scores and (_SCORER_CLASS.search(name) or not has_head):
        raise not_generative(config, "a reward model or a classifier")
    if has_pooling and not has_head:
        raise not_generative(config, _EMBEDDER)
    if has_pooling:
        log.warning("This is an embedding model with an LM head: it may generate nonsense")


def check_headless(config: Mapping[str, Any]) -> None:
    """For a checkpoint that lacks its LM head: raises `Fault` if it was saved without one."""
    if name := model_class(config):
        if _SCORER_CLASS.search(name):
            raise not_generative(config, "a reward model or a classifier")
        if name.endswith("Model") and "LMHead" not in name:
            raise not_generative(config, f"{_EMBEDDER}, with no LM head")
