"""`tgi-py doctor`: the checks of `serve`, all at once, with nothing downloaded or written."""

import asyncio
import logging
import os
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from tgi_py.errors import Fault, TemplateError
from tgi_py.front.chat.template import ChatTemplate
from tgi_py.front.lora import peft_config
from tgi_py.front.lora.cache import tensor_locations
from tgi_py.front.startup.memory_check import MemoryCheck, check_fit
from tgi_py.front.startup.resolve import Resolution, resolve_model
from tgi_py.front.startup.resolve_adapters import ResolvedAdapter, resolve_adapters
from tgi_py.front.text.files import VOCABULARIES
from tgi_py.front.text.tokenizer import Tokenizer
from tgi_py.settings import Settings
from tgi_py.store.fetch import check_disk
from tgi_py.store.files import RepoFile, format_bytes, join_names
from tgi_py.store.formats.tensors import DTYPES
from tgi_py.store.progress import ProgressCounter, show_progress
from tgi_py.store.repo import Repo
from tgi_py.store.sources.ranged_reads import gather_faults
from tgi_py.store.verify import check_hash, check_path, is_zip
from tgi_py.store.weight_files import WeightIndex
from tgi_py.system import devices
from tgi_py.system.memory import usable_cores

log = logging.getLogger(__name__)

_GREETING = "Hello there"
_CHAT = [{"role": "user", "content": _GREETING}]


class Finding(Struct):
    code: str
    found: str
    remedy: str


class DoctorReport(Struct, kw_only=True):
    """What `--json` prints. Null stands for what a fault kept from being learnt."""

    format_version: int = 1
    ok: bool
    model_id: str
    adapter_id: str | None
    location: str | None
    layout: str | None
    commit: str | None
    family: str | None
    weight_files: list[str] | None
    weight_bytes: int | None
    dtype: str | None
    download_bytes: int
    device: str
    shards: int
    memory_needed: int | None
    memory_available: int | None
    warnings: list[str]
    faults: list[Finding]


def doctor(settings: Settings, deep: bool = False, as_json: bool = False) -> int:
    report = asyncio.run(examine(settings, deep=deep))
    print(msgspec.json.format(msgspec.json.encode(report)).decode() if as_json else _text(report))
    return 0 if report.ok else 1


async def examine(settings: Settings, *, deep: bool = False) -> DoctorReport:
    gpus = () if settings.device == "cpu" else devices.find_gpus().gpus
    here = settings.num_shard or len(gpus) or 1
    shards, download = max(here, settings.world_size or here), 0
    with _warnings() as warnings:
        async with AsyncExitStack() as exits:
            found = await resolve_model(settings, exits)
            fit = check_fit(found, shards, here)
            _check_text(found)
            _check_adapters(found, fit, await resolve_adapters(found, exits))
            if found.weights_repo and found.weights:
                with found.gathering():
                    wanted = _check_cache(found.weights_repo, found.weights)
                    download = sum(file.size for file in wanted)
                    if wanted and found.weights_repo.snapshot and not settings.no_cache:
                        check_disk(found.weights_repo.snapshot, wanted)
                if deep:
                    with found.gathering():
                        await _check_hashes(found.weights_repo, found.weights)
    listing, weights = found.repo and found.repo.listing, found.weights
    return DoctorReport(
        ok=not found.faults,
        model_id=found.settings.model_id,
        adapter_id=found.settings.adapter_id,
        location=listing.title if listing else None,
        layout=listing.layout if listing else None,
        commit=listing.commit if listing else None,
        family=fit.spec.family if fit.spec else None,
        weight_files=[file.name for file in weights.files] if weights else None,
        weight_bytes=weights.size if weights else None,
        dtype=DTYPES[weights.dtype][0] if weights else None,
        download_bytes=download,
        device=_device(settings, fit),
        shards=shards,
        memory_needed=fit.room.need if fit.room else None,
        memory_available=fit.room.have if fit.room else None,
        warnings=warnings,
        faults=[Finding(fault.code, fault.problem, fault.remedy) for fault in found.faults],
    )


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Takes what `serve` would warn of out of the log, and into the report."""
    taken: list[str] = []

    class Taker(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if record.levelno >= logging.WARNING:
                taken.append(record.getMessage())
            elif logging.root.isEnabledFor(record.levelno):
                logging.root.handle(record)

    logger = logging.getLogger("tgi_py")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [Taker()], False
    try:
        yield taken
    finally:
        logger.handlers, logger.propagate = before


def _check_text(found: Resolution) -> None:
    if any(all(name in found.files for name in names) for names in VOCABULARIES):
        with found.gathering():
            Tokenizer(found.files)
    with found.gathering():
        template = ChatTemplate(found.files)
        try:
            if template.names and _GREETING not in (text := template.render(_CHAT)):
                log.warning(
                    "The chat template leaves out the user's message: it gives %.200r", text
                )
        except TemplateError as error:
            log.warning("Plain prompts will be served, but a chat fails: %s", error)


def _check_adapters(found: Resolution, fit: MemoryCheck, adapters: list[ResolvedAdapter]) -> None:
    for adapter in adapters:
        with found.gathering():
            config = peft_config.read_config(adapter.config)
            if fit.spec:
                model = peft_config.LoraTargets(fit.spec, found.settings.max_adapter_rank)
                model.targets(config, tensor_locations(adapter.weights))


def _check_cache(repo: Repo, weights: WeightIndex) -> list[RepoFile]:
    """The files that `serve` would download."""
    snapshot, wanted = repo.snapshot, []
    for file in weights.files if snapshot else ():
        sizes = {path: path.stat().st_size for path in (snapshot.copies(file) if snapshot else ())}
        if file.size not in sizes.values():
            wanted.append(file)
            for path, size in sizes.items():
                log.warning(
                    "%s has %d bytes, not %d; it will be fetched again", path, size, file.size
                )
    if (
        snapshot
        and wanted
        and not repo.settings.no_cache
        and not os.access(snapshot.anchor, os.W_OK)
    ):
        log.warning(
            "%s cannot be written, so the weights will go straight to memory", snapshot.root
        )
        return []
    return wanted


async def _check_hashes(repo: Repo, weights: WeightIndex) -> None:
    meter, unchecked = ProgressCounter("Checking hashes", weights.size), []

    async def check(file: RepoFile) -> None:
        zipped = is_zip(weights.files[file])
        copies = repo.snapshot.copies(file) if repo.snapshot else [Path(file.key)]
        if not file.digest and not (zipped and copies):
            unchecked.append(file.name)
        elif not copies:
            await check_hash(repo.source, file, repo.listing.remedy, meter)
        else:
            try:
                await check_path(repo, file, copies[0], zipped, meter)
            except Fault as fault:
                if repo.snapshot is None:
                    raise
                remedy = "delete that copy; the next start fetches it alone"
                raise Fault(fault.code, fault.problem, remedy) from None

    async with show_progress(meter, repo.settings):
        await gather_faults(map(check, weights.files))
    if unchecked:
        log.warning(
            "No hash is on record for %s, so only the header was checked", join_names(unchecked)
        )


def _device(settings: Settings, fit: MemoryCheck) -> str:
    gpus, obstacle = devices.GpuInventory() if settings.device == "cpu" else devices.find_gpus()
    # With too old a driver, `serve` stops: it does not turn to the CPU.
    if fit.gpus or (obstacle and obstacle.code == "gpu-driver-too-old"):
        return ", ".join(f"{gpu.name} ({format_bytes(gpu.memory)})" for gpu in gpus)
    return f"CPU, {usable_cores()} cores" + (f". {obstacle}" if obstacle else "")


def _text(report: DoctorReport) -> str:
    rows = {
        "Model": report.model_id,
        "Adapter": report.adapter_id,
        "Found": report.layout and f"{report.location} ({report.layout})",
        "Commit": report.commit,
        "Family": report.family,
    }
    if report.weight_files:
        size, names = format_bytes(report.weight_bytes or 0), join_names(report.weight_files, 2)
        rows["WeightIndex"] = f"{size}, {report.dtype}, in {names}"
    if report.download_bytes:
        rows["Download"] = format_bytes(report.download_bytes)
    rows["Device"] = report.device
    if report.memory_needed is not None and report.memory_available is not None:
        verdict = "fits" if report.memory_needed <= report.memory_available else "does not fit"
        need, have = format_bytes(report.memory_needed), format_bytes(report.memory_available)
        rows["Memory"] = f"{verdict}: it needs {need} of {have}"
    lines = [f"{label:9}{value}" for label, value in rows.items() if value]
    lines += [f"\nWarning: {warning}" for warning in report.warnings]
    for fault in report.faults:
        lines += [f"\nFault [{fault.code}]: {fault.found}", f"  Remedy: {fault.remedy}"]
    count = len(report.faults)
    verdict = f"{count} fault{'s' * (count > 1)} found." if count else "No fault found."
    return "\n".join([*lines, "", verdict])
