"""Finds what a checkpoint was trained to do: generate, embed, rerank or classify.

The tensors and sentence-transformers' files decide, since `architectures` is often left over from
another stage of training. A reward model or an embedder with tied weights has every tensor that
generation needs, and would write nonsense.
"""

import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from tgi_py.errors import Fault
from tgi_py.specs import sentence_transformers
from tgi_py.specs.config import Config
from tgi_py.specs.families.encoders import ENCODERS, classifier_head
from tgi_py.specs.families.registry import model_type
from tgi_py.specs.pooling import Dense, PoolerSpec, Pooling, TaskKind
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import Shapes

log = logging.getLogger(__name__)

_SCORER_CLASS = re.compile(
    r"(Classification|RewardModel|ForReward\w*|ForScore|ForQuestionAnswering|ForMultipleChoice)$"
)
_CLASSIFIER_CLASS = re.compile(r"For(Sequence|Token)Classification$")
_SCORER_TENSOR = re.compile(r"(^|\.)(score|classifier|qa_outputs|regression_layer)\.")
_HEAD_TENSOR = re.compile(r"(^|\.)(lm_head|embed_out)\.")


def not_generative(config: Mapping[str, Any], kind: str) -> Fault:
    return Fault(
        "not-generative",
        f"This {model_class(config) or model_type(config)} checkpoint is {kind}, "
        "and it does not generate text",
        "pass a model that generates text, or an embedder or classifier that docs/models.md lists",
    )


def model_class(config: Mapping[str, Any]) -> str:
    """The first of the config's `architectures`, or nothing."""
    classes = config.get("architectures")
    return str(classes[0])[:100] if isinstance(classes, list) and classes else ""


def has_lm_head(tensors: Collection[str]) -> bool:
    return any(map(_HEAD_TENSOR.search, tensors))


def check_generates(
    config: Mapping[str, Any], tensors: Collection[str], modules: Mapping[str, bytes]
) -> None:
    """For a model of no built-in family: raises `Fault` if it is a classifier or an embedder."""
    if _has_scores(config, tensors):
        raise not_generative(config, "a reward model or a classifier of no built-in family")
    if _has_modules(modules) and not has_lm_head(tensors):
        raise not_generative(config, "an embedding model of no built-in family")


def with_task(
    spec: DecoderSpec, config: Mapping[str, Any], shapes: Shapes, modules: Mapping[str, bytes]
) -> DecoderSpec:
    """The spec with its task and pooler. `modules` are sentence-transformers' files, by name."""
    name, is_decoder = model_class(config), spec.task.generates
    if _has_modules(modules):
        try:
            return _finish(_from_modules(spec, config, shapes, modules), config, modules)
        except Fault as fault:
            if not (is_decoder and has_lm_head(shapes)):
                raise
            log.warning(
                "%s. It has an LM head, so it only generates, maybe nonsense", fault.problem
            )
            return spec
    if _has_scores(config, shapes):
        return _finish(_as_classifier(spec, config, shapes), config, modules)
    if is_decoder and (spec.tied or has_lm_head(shapes)):
        return spec
    if _SCORER_CLASS.search(name):
        raise not_generative(config, "a reward model or a classifier that lacks its head")
    if is_decoder and (not name.endswith("Model") or "LMHead" in name):
        return spec  # its head has another name, or the tensor check will find it missing
    if is_decoder:
        _check_own_code(config, "AutoModel")
        task = replace(spec.task, kind=TaskKind.EMBED, pooling=Pooling.LAST_TOKEN)
        spec = _headless(replace(spec, task=task))
    log.warning(
        "The model has no %s of sentence-transformers, so it embeds with %s pooling",
        sentence_transformers.MODULES,
        spec.task.pooling,
    )
    return _finish(_projected(spec), config, modules)


def as_lorax_embedder(spec: DecoderSpec, config: Mapping[str, Any], shapes: Shapes) -> DecoderSpec:
    """Under --embedding-dim, LoRAX takes a decoder's mean, then any `linear` of the checkpoint."""
    if not spec.task.generates or _has_scores(config, shapes):
        return with_task(spec, config, shapes, {})
    spec = _projected(spec)
    layers, width = spec.pooler.layers, spec.task.dimensions
    if shape := shapes.get("linear.weight"):
        layers, width = (*layers, Dense("linear", shape[0], "linear.bias" in shapes)), shape[0]
    task = replace(spec.task, kind=TaskKind.EMBED, pooling=Pooling.MEAN, dimensions=width)
    return _headless(replace(spec, task=task, pooler=PoolerSpec(layers)))


def _has_scores(config: Mapping[str, Any], tensors: Collection[str]) -> bool:
    if _SCORER_CLASS.search(model_class(config)):
        return any(map(_SCORER_TENSOR.search, tensors)) or any("v_head" in t for t in tensors)
    return any(map(_SCORER_TENSOR.match, tensors)) and not has_lm_head(tensors)


def _has_modules(modules: Mapping[str, bytes]) -> bool:
    """A cross-encoder lists its transformer alone, and that holds its head."""
    return sum(each.kind != "Dropout" for each in sentence_transformers.read_modules(modules)) > 1


def _headless(spec: DecoderSpec) -> DecoderSpec:
    return replace(spec, task=replace(spec.task, generates=False), tied=False)


def _projected(spec: DecoderSpec) -> DecoderSpec:
    """OPT-350M's hidden states are those after its projection out."""
    width = spec.embedding_width
    layers = (Dense("{}project_out", width, bias=False),) if width else ()
    task = replace(spec.task, dimensions=width or spec.hidden)
    return replace(spec, task=task, pooler=PoolerSpec(layers))


def _check_own_code(config: Mapping[str, Any], auto_class: str) -> None:
    """Such code often makes a decoder attend both ways, and no tensor shows that."""
    own_code = config.get("auto_map")
    if isinstance(own_code, Mapping) and auto_class in own_code and "is_causal" not in config:
        raise Fault(
            "unsupported-config",
            f"This {model_type(config)} model pools with its repository's own code, which may "
            "attend both ways",
            'read that code, and add "is_causal": true or false to config.json',
        )


def _from_modules(
    spec: DecoderSpec, config: Mapping[str, Any], shapes: Shapes, modules: Mapping[str, bytes]
) -> DecoderSpec:
    spec = sentence_transformers.with_modules(_projected(spec), modules)
    if spec.pooler.answer_tokens:
        return spec
    if spec.family not in ENCODERS:
        _check_own_code(config, "AutoModel")
    # Steps of whole prompts leave no room for decoding beside them.
    return spec if has_lm_head(shapes) and not spec.takes_whole_prompts else _headless(spec)


def _as_classifier(spec: DecoderSpec, config: Mapping[str, Any], shapes: Shapes) -> DecoderSpec:
    name, values = model_class(config), Config(config)
    per_token, pad_token = name.endswith("ForTokenClassification"), None
    if spec.family in ENCODERS:
        pooling, layers, module = classifier_head(spec, values, per_token)
        is_known = _CLASSIFIER_CLASS.search(name) or not name
    else:
        _check_own_code(config, f"AutoModelFor{'Token' if per_token else 'Sequence'}Classification")
        pooling, layers = Pooling.LAST_TOKEN, _projected(spec).pooler.layers
        module = "score" if "score.weight" in shapes else "classifier"
        is_known = _CLASSIFIER_CLASS.search(name) or not _SCORER_CLASS.search(name)
        pad_token = values.text_model().values.get("pad_token_id")
    if not is_known or len(shape := shapes.get(f"{module}.weight", ())) != 2 or not shape[0]:
        raise not_generative(config, "a reward model or a classifier with a head of its own kind")
    task = replace(
        spec.task,
        kind=TaskKind.CLASSIFY_TOKENS if per_token else TaskKind.CLASSIFY,
        pooling=None if per_token else pooling,
        dimensions=shape[0],
        pad_token=pad_token if type(pad_token) is int and not per_token else None,
    )
    layers = (*layers, Dense(module, shape[0], bias=f"{module}.bias" in shapes))
    return _headless(replace(spec, task=task, pooler=PoolerSpec(layers)))


def _finish(
    spec: DecoderSpec, config: Mapping[str, Any], modules: Mapping[str, bytes]
) -> DecoderSpec:
    """Adds a classifier's labels, and how texts are prepared."""
    task, count = spec.task, spec.task.dimensions
    if task.kind is not TaskKind.EMBED:
        names = Config(config).section("id2label").values
        names = names if len(names) == count else {}
        is_multi_label = config.get("problem_type") == "multi_label_classification"
        task = replace(
            task,
            kind=TaskKind.RERANK if count == 1 and task.pooling else task.kind,
            labels=tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count)),
            independent_labels=count == 1 or is_multi_label,
        )
    return replace(spec, task=sentence_transformers.with_input_options(task, modules))
