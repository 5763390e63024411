"""What `tgi-py doctor` prints: the fields of `--json`, and the text that is made from them."""

from collections.abc import Iterator

from msgspec import Struct

from tgi_py.store.files import format_bytes, join_names


class Finding(Struct):
    """One fault, as `--json` prints it."""

    code: str
    found: str  # the problem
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
    task: str | None  # what the model gives: text, embeddings or labels
    chat_notation: str | None  # how the model writes tool calls and reasoning
    weight_files: list[str] | None
    weight_bytes: int | None
    dtype: str | None
    download_bytes: int
    device: str
    shards: int
    memory_needed: int | None
    memory_available: int | None
    vision_tower_bytes: int | None  # the part of `memory_needed`; 0 if it takes no images
    drafter_bytes: int | None  # likewise; 0 if only n-grams draft
    # What the caches take on a shard.
    kv_bytes_per_token: int | None  # in the layers that attend to the whole context
    window_bytes_per_token: dict[int, int] | None  # by window, in the layers that have it
    state_bytes: int | None  # for a sequence, or a snapshot
    warnings: list[str]
    faults: list[Finding]


def _describe_caches(report: DoctorReport) -> Iterator[str]:
    if report.kv_bytes_per_token:
        yield f"{format_bytes(report.kv_bytes_per_token)} a token"
    for window, cost in (report.window_bytes_per_token or {}).items():
        yield f"{format_bytes(cost)} for each of a sequence's last {window:,} tokens"
    if report.state_bytes:
        yield f"{format_bytes(report.state_bytes)} of recurrent state a sequence"


def format_report(report: DoctorReport) -> str:
    rows = {
        "Model": report.model_id,
        "Adapter": report.adapter_id,
        "Found": report.layout and f"{report.location} ({report.layout})",
        "Commit": report.commit,
        "Family": report.family,
        "Task": report.task,
        "Chat": report.chat_notation,
    }
    if report.weight_files:
        size, names = format_bytes(report.weight_bytes or 0), join_names(report.weight_files, 2)
        rows["Weights"] = f"{size}, {report.dtype}, in {names}"
    if report.download_bytes:
        rows["Download"] = format_bytes(report.download_bytes)
    rows["Device"] = report.device
    if report.memory_needed is not None and report.memory_available is not None:
        verdict = "fits" if report.memory_needed <= report.memory_available else "does not fit"
        needed, available = (
            format_bytes(report.memory_needed),
            format_bytes(report.memory_available),
        )
        rows["Memory"] = f"{verdict}: it needs {needed} of {available}"
    if report.vision_tower_bytes:
        size = format_bytes(report.vision_tower_bytes)
        rows["Images"] = f"{size} of that is the vision tower, while it encodes the largest image"
    if report.drafter_bytes:
        rows["Drafter"] = (
            f"{format_bytes(report.drafter_bytes)} of that is for speculative decoding"
        )
    rows["Cache"] = ", plus ".join(_describe_caches(report))
    lines = [f"{label:9}{value}" for label, value in rows.items() if value]
    lines += [f"\nWarning: {warning}" for warning in report.warnings]
    for fault in report.faults:
        lines += [f"\nFault [{fault.code}]: {fault.found}", f"  Remedy: {fault.remedy}"]
    count = len(report.faults)
    verdict = f"{count} fault{'s' * (count > 1)} found." if count else "No fault found."
    return "\n".join([*lines, "", verdict])
