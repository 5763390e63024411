"""Resolves --draft-model, and checks that it can draft for the model."""

import dataclasses
import logging
from contextlib import AsyncExitStack

from msgspec.structs import replace

from tgi_py import specs
from tgi_py.errors import Fault, Faults
from tgi_py.front.startup.discover import discover
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.model import ResolvedDraft
from tgi_py.front.text.files import VOCABULARIES
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.families.registry import model_type
from tgi_py.specs.medusa import MedusaSpec, is_medusa, medusa_spec
from tgi_py.specs.quantization import AT_LOAD, QuantScheme
from tgi_py.store.gather import each_fault

log = logging.getLogger(__name__)

_NUM_COMPARED_TOKENS = 2000
# Models of one family often differ in a few special tokens, which costs only those drafts.
_MIN_SHARED_TOKENS = 0.95


async def discover_draft(target: Discovery, exits: AsyncExitStack) -> Discovery | None:
    """Finds the files of --draft-model, if it is given. Its faults join the target's."""
    settings = target.settings
    if not settings.draft_model:
        return None
    own_settings = replace(
        settings,
        model_id=settings.draft_model,
        revision=settings.draft_revision,
        draft_model=None,
        draft_revision=None,
        # These describe the target alone.
        weights_cache_override=None,
        tokenizer_config_path=None,
        chat_template=None,
        quantize=None,
        rope_scaling=None,
        rope_factor=None,
        adapter_id=None,
        model_impl="auto",
    )
    draft = await discover(own_settings, exits, is_draft=True)
    target.faults += map(_of_draft, draft.faults)
    return None if draft.faults else draft


def resolve_draft(
    draft: Discovery, target: Discovery, target_spec: DecoderSpec | None, on_gpu: bool
) -> ResolvedDraft | None:
    """None, with a notice, if the target verifies no drafts. Raises `Fault`."""
    if target_spec is None or not target_spec.task.generates:
        reason = "does not generate text" if target_spec else "runs through transformers"
        log.warning("--draft-model has no effect: the model %s", reason)
        return None
    assert draft.config is not None
    spec: DecoderSpec | MedusaSpec
    try:
        if is_medusa(draft.config):
            spec = medusa_spec(draft.config, target_spec, draft.shapes)
        else:
            spec = _draft_model_spec(draft)
    except Fault as fault:
        raise Faults([_of_draft(each) for each in each_fault(fault)]) from None
    if isinstance(spec, DecoderSpec):
        _check_tokenizer(draft, target)
    if not spec.scheme:
        spec = dataclasses.replace(spec, scheme=_scheme_at_load(target.settings, on_gpu))
    elif target.settings.draft_quantize:
        log.warning("--draft-quantize has no effect: the draft model is quantised already")
    return ResolvedDraft(spec=spec, storage=draft.storage())


def _draft_model_spec(draft: Discovery) -> DecoderSpec:
    assert draft.config is not None
    if draft.adapter_repo:
        raise _unusable(f"{draft.adapter_repo.listing.title} is a PEFT adapter")
    spec = specs.spec_from_config(draft.config, draft.settings)
    if spec is None or spec.takes_whole_prompts:
        family = model_type(draft.config)
        raise _unusable(f"{draft.settings.model_id} is a {family} model, which cannot draft")
    match = specs.match_tensors(spec, draft.shapes)
    match.raise_faults()
    return match.spec


def _scheme_at_load(settings: Settings, on_gpu: bool) -> QuantScheme | None:
    """On a CPU, 8 bits make a draft nearly twice as fast, and hardly change it."""
    has_int8_kernels = not on_gpu and settings.kernels == "auto"
    default = "int8" if has_int8_kernels and settings.dtype != "float32" else "none"
    return AT_LOAD.get(settings.draft_quantize or default)


def _check_tokenizer(draft: Discovery, target: Discovery) -> None:
    """Drafts are token ids, so an id must be the same text to both models."""
    names = [name for group in VOCABULARIES for name in group]
    if target.faults or all(draft.files.get(name) == target.files.get(name) for name in names):
        return
    ours, theirs = Tokenizer(target.files), Tokenizer(draft.files)
    ids = range(0, ours.vocab_size, -(-ours.vocab_size // _NUM_COMPARED_TOKENS))
    differing = [i for i in ids if ours.token_bytes(i) != theirs.token_bytes(i)]
    if len(differing) > (1 - _MIN_SHARED_TOKENS) * len(ids):
        example = differing[len(differing) // 2]
        raise Fault(
            "draft-model-mismatch",
            f"{target.settings.draft_model} has another tokenizer than {target.settings.model_id}: "
            f"its token {example} is {theirs.token_text(example)!r}, "
            f"not {ours.token_text(example)!r}",
            "name a smaller model of the same family as --draft-model",
        )


def _of_draft(fault: Fault) -> Fault:
    """Says which of the two models a fault is about, and names its flags in the remedy."""
    remedy = fault.remedy.replace("--revision", "--draft-revision")
    if fault.code == "gguf-choice":
        remedy = remedy.replace("--model-id", "--draft-model")
    return Fault(fault.code, f"--draft-model: {fault.problem}", remedy)


def _unusable(problem: str) -> Fault:
    return Fault(
        "draft-model-mismatch",
        problem,
        "name a small text generator of a built-in family, with the model's tokenizer",
    )
