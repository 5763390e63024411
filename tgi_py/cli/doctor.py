"""`tgi-py doctor`: the checks of `serve`, all at once, with nothing downloaded or written."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tgi_py.cli.doctor_report import DoctorReport, Finding, format_report
from tgi_py.errors import Fault, TemplateError
from tgi_py.front.chat.conversation import ChatMessage, Conversation
from tgi_py.front.chat.format import ChatFormat
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.lora import peft_config
from tgi_py.front.lora.fetcher import tensor_locations
from tgi_py.front.lora.targets import LoraTargets
from tgi_py.front.startup.discovery import Discovery
from tgi_py.front.startup.resolve import Inspection, inspect_model
from tgi_py.front.startup.resolve_adapters import ResolvedAdapter, resolve_adapters
from tgi_py.front.text.files import VOCABULARIES
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.settings import Settings
from tgi_py.store.cache.snapshot import bytes_left, check_disk
from tgi_py.store.files import RepoFile, format_bytes, join_names
from tgi_py.store.gather import gather_faults
from tgi_py.store.hashing import check_hash
from tgi_py.store.progress import ProgressCounter, show_progress
from tgi_py.store.repo import Repo
from tgi_py.store.verify import check_path, is_zip
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system import devices
from tgi_py.system.memory import usable_cores

log = logging.getLogger(__name__)

_GREETING = "Hello there"
_CHAT = Conversation(messages=(ChatMessage("user", _GREETING),))


def doctor(settings: Settings, deep: bool = False, as_json: bool = False) -> int:
    """Prints the report, and returns the exit status."""
    report = asyncio.run(examine(settings, deep=deep))
    print(
        msgspec.json.format(msgspec.json.encode(report)).decode()
        if as_json
        else format_report(report)
    )
    return 0 if report.ok else 1


async def examine(settings: Settings, *, deep: bool = False) -> DoctorReport:
    """Runs every check. `deep` also reads the weights, to verify their hashes."""
    gpus = () if settings.device == "cpu" else devices.find_gpus().gpus
    num_local_shards = settings.num_shard or len(gpus) or 1
    num_shards, download = max(num_local_shards, settings.world_size or num_local_shards), 0
    with _capture_warnings() as warnings:
        async with AsyncExitStack() as exits:
            # With a cache, a file whose header cannot be read would be downloaded whole.
            read_only = replace(settings, no_cache=True)
            inspection = await inspect_model(read_only, exits, num_shards, num_local_shards)
            discovery = inspection.discovery
            chat_notation = _check_tokenizer_and_template(discovery)
            adapters = await resolve_adapters(discovery, exits)
            _check_adapters(inspection, adapters)
            on_disk = []  # all snapshots are in one cache, so their downloads share its disk
            for repo, index in _checkpoints(inspection, adapters):
                with discovery.faults.collect():
                    to_download = _files_to_download(repo, index, settings.no_cache)
                    download += sum(file.size for file in to_download)
                    if to_download and repo.snapshot and not settings.no_cache:
                        on_disk.append((repo.snapshot, to_download))
                if deep:
                    with discovery.faults.collect():
                        await _check_hashes(repo, index)
            if on_disk:
                with discovery.faults.collect():
                    check_disk(on_disk[0][0], sum(bytes_left(*each) for each in on_disk))
    listing, weights = discovery.repo and discovery.repo.listing, discovery.weights
    caches = inspection.memory.caches if inspection.memory else None
    return DoctorReport(
        ok=not discovery.faults,
        model_id=discovery.settings.model_id,
        adapter_id=discovery.settings.adapter_id,
        location=listing.title if listing else None,
        layout=listing.layout if listing else None,
        commit=listing.commit if listing else None,
        family=inspection.spec.family if inspection.spec else None,
        task=inspection.spec.task.describe() if inspection.spec else None,
        chat_notation=chat_notation,
        weight_files=[file.name for file in weights.files] if weights else None,
        weight_bytes=weights.size if weights else None,
        dtype=_gguf_types(weights) if weights and discovery.is_gguf else inspection.stored_dtype,
        download_bytes=download,
        device=_describe_device(settings, inspection),
        shards=num_shards,
        memory_needed=inspection.memory.needed if inspection.memory else None,
        memory_available=inspection.memory.available if inspection.memory else None,
        vision_tower_bytes=inspection.memory.tower if inspection.memory else None,
        drafter_bytes=inspection.memory.drafter if inspection.memory else None,
        kv_bytes_per_token=caches.token_bytes if caches else None,
        window_bytes_per_token=dict(caches.window_token_bytes) if caches else None,
        state_bytes=caches.state_bytes if caches else None,
        warnings=warnings,
        faults=[Finding(fault.code, fault.problem, fault.remedy) for fault in discovery.faults],
    )


@contextmanager
def _capture_warnings() -> Iterator[list[str]]:
    """Captures the warnings that `serve` would log, for the report."""
    warnings: list[str] = []

    class WarningCollector(logging.Handler):
        """Keeps warnings and errors, and passes other records on."""

        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                warnings.append(record.getMessage())
            elif logging.root.isEnabledFor(record.levelno):
                logging.root.handle(record)

    logger = logging.getLogger("tgi_py")
    saved = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [WarningCollector()], False
    try:
        yield warnings
    finally:
        logger.handlers, logger.propagate = saved


def _check_tokenizer_and_template(discovery: Discovery) -> str | None:
    """Loads the tokenizer, renders a one-message chat, and describes the model's notation."""
    tokenizer = None
    if any(all(name in discovery.files for name in names) for names in VOCABULARIES):
        with discovery.faults.collect():
            tokenizer = Tokenizer(discovery.files)
    with discovery.faults.collect():
        template = ChatTemplate(discovery.files)
        if not (tokenizer and template.names):
            return None
        chat_format = ChatFormat(template, tokenizer)
        try:
            if _GREETING not in (text := chat_format.render(_CHAT).text):
                log.warning(
                    "The chat template leaves out the user's message: it gives %.200r", text
                )
            return chat_format.notation.describe()
        except TemplateError as error:
            log.warning("Plain prompts will be served, but a chat fails: %s", error)
    return None


def _check_adapters(inspection: Inspection, adapters: list[ResolvedAdapter]) -> None:
    discovery, settings = inspection.discovery, inspection.discovery.settings
    for adapter in adapters:
        with discovery.faults.collect():
            config = peft_config.read_config(adapter.config)
            if inspection.spec:
                model = LoraTargets(
                    inspection.spec, settings.max_adapter_rank, settings.merge_adapter_weights
                )
                model.check_identity(adapter.weights.fingerprint)
                model.targets(config, tensor_locations(adapter.weights))


def _checkpoints(
    inspection: Inspection, adapters: list[ResolvedAdapter]
) -> list[tuple[Repo, WeightIndex]]:
    """The weights that `serve` would fetch: the model's, the draft model's and the adapters'."""
    model, draft = inspection.discovery, inspection.draft
    found = [(model.weights_repo, model.weights)] if model.weights_repo and model.weights else []
    if draft:
        found.append((draft.storage.weights_repo, draft.storage.weights))
    found += [(adapter.repo, adapter.weights) for adapter in adapters]
    # A model may be its own draft model, and an adapter may have two names.
    distinct = {(repo.listing.title, *index.files): (repo, index) for repo, index in found}
    return list(distinct.values())


def _files_to_download(repo: Repo, weights: WeightIndex, no_cache: bool) -> list[RepoFile]:
    """The files that `serve` would download."""
    snapshot, to_download = repo.snapshot, []
    for file in weights.files if snapshot else ():
        sizes = {path: path.stat().st_size for path in (snapshot.copies(file) if snapshot else ())}
        if file.size not in sizes.values():
            to_download.append(file)
            for path, size in sizes.items():
                log.warning(
                    "%s has %d bytes, not %d; it will be fetched again", path, size, file.size
                )
    if snapshot and to_download and not no_cache and not os.access(snapshot.anchor, os.W_OK):
        log.warning(
            "%s cannot be written, so the weights will go straight to memory", snapshot.root
        )
        return []
    return to_download


async def _check_hashes(repo: Repo, weights: WeightIndex) -> None:
    progress, unchecked = ProgressCounter("Checking hashes", weights.size), []

    async def check(file: RepoFile) -> None:
        zipped = is_zip(weights.files[file])
        copies = repo.snapshot.copies(file) if repo.snapshot else [Path(file.key)]
        if not file.digest and not (zipped and copies):
            unchecked.append(file.name)
        elif not copies:
            await check_hash(repo.source, file, repo.listing.remedy, progress)
        else:
            try:
                await check_path(repo, file, copies[0], zipped, progress)
            except Fault as fault:
                if repo.snapshot is None:
                    raise
                remedy = "delete that copy; the next start fetches it alone"
                raise Fault(fault.code, fault.problem, remedy) from None

    async with show_progress(progress, repo.settings):
        await gather_faults(map(check, weights.files))
    if unchecked:
        log.warning(
            "No hash is on record for %s, so only the header was checked", join_names(unchecked)
        )


def _gguf_types(weights: WeightIndex) -> str:
    """The tensors' types, from the one that takes the most bytes to the least."""
    sizes = Counter[str]()
    for info in weights.tensors.values():
        sizes[info.dtype] += info.nbytes
    return " + ".join(name for name, _ in sizes.most_common())


def _describe_device(settings: Settings, inspection: Inspection) -> str:
    gpus, obstacle = devices.GpuInventory() if settings.device == "cpu" else devices.find_gpus()
    # An obstacle that is a fault, such as too old a driver, stops `serve`: it will not use the CPU.
    if inspection.gpus or (gpus and obstacle in inspection.discovery.faults):
        return ", ".join(f"{gpu.name} ({format_bytes(gpu.memory)})" for gpu in gpus)
    return f"CPU, {usable_cores()} cores" + (f". {obstacle}" if obstacle else "")
