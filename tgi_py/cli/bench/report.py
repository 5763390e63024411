"""What one concurrency level measured, and the table and plot of several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from tgi_py.cli.bench.client import RequestTiming, tokens_per_second

COLUMNS = (
    *("At once", "Tokens/s", "First token p50, ms", "p99"),
    *("Per token, ms", "Inter-token p50, ms", "p99"),
)


@dataclass(frozen=True, slots=True)
class Level:
    """The results at one concurrency level. Its fields are the keys of the JSON report."""

    concurrency: int
    requests: int
    mean_input_tokens: float | None  # as the server counts them
    mean_output_tokens: float
    output_tokens_per_second: float
    first_token_p50_ms: float
    first_token_p99_ms: float
    per_token_mean_ms: float
    inter_token_p50_ms: float
    inter_token_p99_ms: float

    @classmethod
    def of(cls, concurrency: int, replies: list[RequestTiming]) -> "Level":
        first_token_ms = [1000 * reply.first_token_seconds for reply in replies]
        pauses = [1000 * pause for reply in replies for pause in reply.pauses] or [0.0]
        inputs = [reply.prompt_tokens for reply in replies if reply.prompt_tokens]
        return cls(
            concurrency,
            len(replies),
            fmean(inputs) if inputs else None,
            fmean(reply.tokens for reply in replies),
            tokens_per_second(replies),
            percentile(first_token_ms, 50),
            percentile(first_token_ms, 99),
            1000 * fmean(reply.seconds_per_token for reply in replies),
            percentile(pauses, 50),
            percentile(pauses, 99),
        )

    def cells(self) -> list[str]:
        figures = (
            *(self.output_tokens_per_second, self.first_token_p50_ms, self.first_token_p99_ms),
            *(self.per_token_mean_ms, self.inter_token_p50_ms, self.inter_token_p99_ms),
        )
        return [str(self.concurrency), *(f"{figure:,.1f}" for figure in figures)]


def percentile(values: Sequence[float], rank: int) -> float:
    """The nearest-rank percentile: the smallest value that `rank` percent do not exceed."""
    return sorted(values)[-(-len(values) * rank // 100) - 1]


class Table:
    """A Markdown table that prints each row at once, since a row can take long to measure."""

    def __init__(self, columns: Iterable[str]) -> None:
        names = [name.ljust(7) for name in columns]
        self._widths = list(map(len, names))
        self.add(names)
        self.add("-" * width for width in self._widths)

    def add(self, cells: Iterable[object]) -> None:
        padded = (str(cell).ljust(width) for cell, width in zip(cells, self._widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def plot(curves: Mapping[str, Sequence[Level]], title: str, path: Path) -> None:
    """Plots throughput against time per token and time to first token, one curve per server."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    latencies = {
        "per_token_mean_ms": "Time per token, ms",
        "first_token_p50_ms": "Time to first token (median), ms",
    }
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (field, label) in zip(panels, latencies.items(), strict=True):
        for name, levels in curves.items():
            points = [(getattr(level, field), level.output_tokens_per_second) for level in levels]
            panel.plot(*zip(*points, strict=True), marker="o", label=name)
            for level, point in zip(levels, points, strict=True):
                panel.annotate(level.concurrency, point, (5, -11), textcoords="offset points")
        panel.set_xlabel(label)
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)
    panels[0].set(ylabel="Output tokens/s", ylim=(0, None))
    panels[0].legend(title="Numbers are streams at once")
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=120)
