"""Gives a spec its task: from the model's files, its default adapter and the flags."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tgi_py.errors import Fault
from tgi_py.front.lora.peft_config import CLASSIFIER, whole_tensors
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.resolve_adapters import ResolvedAdapter
from tgi_py.front.text.files import read_object
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.pooling import TaskKind
from tgi_py.specs.task import as_lorax_embedder, with_task
from tgi_py.store.weight_files import WeightIndex

log = logging.getLogger(__name__)

_PEFT_TASKS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}
# A prompt that cannot be cut into chunks sets the size of every step's buffers.
_DEFAULT_MAX_WHOLE_PROMPT = 8192


def resolve_task(
    spec: DecoderSpec, discovery: Discovery, adapter: ResolvedAdapter | None
) -> DecoderSpec:
    """Raises `Fault`. It also changes `discovery.weights` to the tensors that the task reads."""
    config, modules, settings = discovery.config, discovery.module_files, discovery.settings
    assert config is not None and discovery.weights is not None
    if not spec.task.generates:
        discovery.weights = discovery.weights.renamed(_modern_names(discovery.weights))
    if adapter and (head := _take_adapter_head(discovery, adapter)):
        config, modules = config | head, {}
    shapes = discovery.shapes
    if settings.embedding_dim and not modules:
        spec = as_lorax_embedder(spec, config, shapes)
    else:
        spec = with_task(spec, config, shapes, modules)
    _check_embedding_dim(spec, settings)
    if spec.task.kind is TaskKind.GENERATE:
        return spec
    max_length = _max_length(spec, settings, discovery.files)
    return replace(spec, task=replace(spec.task, max_length=max_length))


def _modern_names(weights: WeightIndex) -> dict[str, str]:
    """Checkpoints that came from TensorFlow call a norm's tensors gamma and beta."""
    return {
        re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name)): name
        for name in weights.tensors
    }


def _take_adapter_head(discovery: Discovery, adapter: ResolvedAdapter) -> dict[str, Any] | None:
    """Makes the default adapter's classifier the model's, if the model has none of its shape.

    Returns the keys of config.json that then change.
    """
    assert discovery.weights is not None
    base, tensors = discovery.weights, adapter.weights.tensors
    if not (name := _PEFT_TASKS.get(str(adapter.config.get("task_type")))):
        return None
    try:
        saved = whole_tensors(tensors)
    except Fault:  # loading the adapter reports it
        return None
    own = {f"{m}.{kind}": stored for (m, kind), stored in saved.items() if CLASSIFIER.search(m)}
    shapes = base.shapes
    if all(shapes.get(new) == tensors[old].shape for new, old in own.items()):
        return None
    kept = {each: each for each in base.tensors if not CLASSIFIER.search(each)}
    discovery.weights = base.renamed(kept)
    discovery.tables = adapter.repo, adapter.weights.renamed(own)
    log.info("The model takes its classifier from %s", discovery.settings.adapter_id)
    saved_config = read_object(adapter.files, "config.json")
    labels = {key: saved_config.get(key) for key in ("id2label", "problem_type")}
    return labels | {"architectures": [name]}


def _check_embedding_dim(spec: DecoderSpec, settings: Settings) -> None:
    asked, task = settings.embedding_dim, spec.task
    if asked and (task.kind is not TaskKind.EMBED or asked > task.dimensions):
        has = f"embeddings of {task.dimensions}" if task.kind is TaskKind.EMBED else "no embeddings"
        raise Fault(
            "flags-conflict",
            f"--embedding-dim is {asked}, and the model gives {has}",
            "leave that flag out",
        )


def _max_length(spec: DecoderSpec, settings: Settings, files: Mapping[str, bytes]) -> int:
    """The length that the model was trained on, unless a flag asks for what its positions allow."""
    declared = read_object(files, "tokenizer_config.json").get("model_max_length")
    declared = declared if type(declared) is int and declared > 0 else spec.max_length
    length = min(settings.max_input_tokens or spec.task.max_length or declared, spec.max_length)
    default = None if settings.max_input_tokens else _DEFAULT_MAX_WHOLE_PROMPT
    step = settings.max_batch_prefill_tokens or default
    if spec.takes_whole_prompts and step and step < length:
        log.warning(
            "An input may have %d tokens rather than %d, since it runs in one step: "
            "--max-batch-prefill-tokens sets that size",
            *(step, length),
        )
        return step
    return length
