"""From settings to a `ResolvedModel`: finds the files, builds the spec and checks that all fits."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from tgi_py import specs
from tgi_py.front.startup.adapter_tables import swap_tables
from tgi_py.front.startup.discover import discover, use_adapter_tokenizer
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.draft import discover_draft, resolve_draft
from tgi_py.front.startup.memory_check import MemoryCheck, MemoryEstimate
from tgi_py.front.startup.model import ResolvedDraft, ResolvedModel
from tgi_py.front.startup.overrides import override_files
from tgi_py.front.startup.resolve_adapters import ResolvedAdapter, resolve_default_adapter
from tgi_py.front.startup.task import resolve_task
from tgi_py.settings import Settings
from tgi_py.specs import DecoderSpec
from tgi_py.specs.families.registry import model_type
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.mtp import with_mtp
from tgi_py.specs.task import check_generates
from tgi_py.specs.tensors import abbreviate
from tgi_py.specs.vision.matching import with_vision
from tgi_py.system.devices import Gpu, check_devices

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Inspection:
    """The outcome of every start-up check, as `doctor` reports it.

    What a fault kept from being learnt is None, and `discovery.faults` has the fault.
    """

    discovery: Discovery
    gpus: tuple[Gpu, ...] = ()
    spec: DecoderSpec | None = None
    stored_dtype: str | None = None
    memory: MemoryEstimate | None = None
    draft: ResolvedDraft | None = None


async def resolve(
    settings: Settings, exits: AsyncExitStack, num_shards: int = 1, num_local_shards: int = 1
) -> ResolvedModel:
    """Raises every fault at once, as `Faults`. It reads no weights and writes nothing.

    `exits` closes the connections that the model's `storage` holds.
    """
    inspection = await inspect_model(settings, exits, num_shards, num_local_shards)
    discovery = inspection.discovery
    storage = discovery.storage()
    assert discovery.config is not None and inspection.stored_dtype  # or there was a fault
    return ResolvedModel(
        settings=discovery.settings,
        config=discovery.config,
        model_type=model_type(discovery.config),
        spec=inspection.spec,
        stored_dtype=inspection.stored_dtype,
        files=discovery.files,
        storage=storage,
        draft=inspection.draft,
    )


async def inspect_model(
    settings: Settings, exits: AsyncExitStack, num_shards: int, num_local_shards: int
) -> Inspection:
    """Runs each check that the faults before it leave possible. It raises no `Fault`."""
    discovery = await discover(settings, exits)
    adapter = (
        await resolve_default_adapter(discovery.settings, exits) if discovery.weights else None
    )
    draft = await discover_draft(discovery, exits)
    return await asyncio.to_thread(
        _run_checks, discovery, adapter, draft, num_shards, num_local_shards
    )


def _run_checks(
    discovery: Discovery,
    adapter: ResolvedAdapter | None,
    draft: Discovery | None,
    num_shards: int,
    num_local_shards: int,
) -> Inspection:
    settings, config, weights = discovery.settings, discovery.config, discovery.weights
    inspection = Inspection(discovery, stored_dtype=weights.dtype if weights else None)
    device_is_known = False  # without a device, there is no memory to compare the model with
    with discovery.faults.collect():
        inspection.gpus = check_devices(settings, num_local_shards)
        device_is_known = True
    if config is None:
        return inspection
    with discovery.faults.collect():
        inspection.spec = _build_spec(config, discovery, adapter, num_shards)
        if draft:
            on_gpu = bool(inspection.gpus)
            inspection.draft = resolve_draft(draft, discovery, inspection.spec, on_gpu)
        elif inspection.spec and inspection.spec.task.generates and _wants_mtp(settings):
            inspection.spec = with_mtp(inspection.spec, discovery.shapes)
        if inspection.spec and _needs_whole_vocabulary(inspection, num_shards > num_local_shards):
            inspection.spec = replace(inspection.spec, whole_vocabulary=True)
        if weights and inspection.stored_dtype and device_is_known:
            check = MemoryCheck(
                settings=settings,
                config=config,
                spec=inspection.spec,
                checkpoint_bytes=weights.size,
                stored_dtype=inspection.stored_dtype,
                gpus=inspection.gpus,
                num_shards=num_shards,
                num_local_shards=num_local_shards,
                draft=inspection.draft,
            )
            check = check.without_mtp_if_too_large().without_tower_if_too_large()
            inspection.spec, inspection.memory = check.spec, check.estimate()
            check.require_fit(inspection.memory)
    return inspection


def _needs_whole_vocabulary(inspection: Inspection, spans_hosts: bool) -> bool:
    """Whether shards must not split the embedding and the LM head, for a reason outside the spec.

    Medusa heads run on rank 0 alone. Between CPU hosts, the logits of a batch can take longer to
    send over TCP than to compute.
    """
    draft = inspection.draft.spec if inspection.draft else None
    shares_head = isinstance(draft, MedusaSpec) and draft.shares_lm_head
    return shares_head or (spans_hosts and not inspection.gpus)


def _wants_mtp(settings: Settings) -> bool:
    return settings.mtp and settings.speculate != 0


def _build_spec(
    config: Mapping[str, Any],
    discovery: Discovery,
    adapter: ResolvedAdapter | None,
    num_shards: int,
) -> DecoderSpec | None:
    """The spec, matched to the checkpoint if there is one. None if transformers runs the model."""
    settings, weights = discovery.settings, discovery.weights
    is_forced = settings.model_impl == "transformers"
    spec = None if is_forced else specs.spec_from_config(config, settings)
    if spec is None:
        check_generates(config, discovery.shapes, discovery.module_files)
        log.warning("%s", specs.check_fallback(config, settings, num_shards))
    if spec is None or weights is None:
        return spec
    spec = resolve_task(spec, discovery, adapter)
    match = specs.match_tensors(spec, discovery.shapes)
    match.raise_faults()
    merging = settings.merge_adapter_weights
    generates = spec.task.generates
    if adapter and generates and (swap := swap_tables(spec, match.spec, weights, adapter, merging)):
        match = specs.match_tensors(swap.spec, swap.base.shapes | swap.own.shapes)
        match.raise_faults()
        discovery.weights, discovery.tables = swap.base, (adapter.repo, swap.own)
        use_adapter_tokenizer(discovery, adapter.files)
        override_files(discovery.files, settings)
        log.info(
            "%s has its own embedding or LM head, so it serves every request, and no other "
            "adapter can load",
            settings.adapter_id,
        )
    if match.unexpected:
        names = abbreviate(match.unexpected)
        log.warning("Tensors that %s has no use for are skipped: %s", spec.family, names)
    if settings.max_images == 0 or not generates:
        return match.spec
    return with_vision(match.spec, config, discovery.files, weights.shapes)
