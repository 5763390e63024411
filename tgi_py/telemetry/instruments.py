"""Prometheus counters, gauges and histograms. They are not thread-safe.

prometheus_client is not used because it adds `_total` to a counter's name, and TGI's dashboards
expect names without it.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

# The suffix to the metric's name, the labels, and the value.
Sample = tuple[str, dict[str, str], float]


class Instrument:
    """The base class of a metric, which has at most one label.

    The label's `values` are all given beforehand, so that each series is exported from 0.
    """

    kind: str

    def __init__(self, help: str, label: str = "", values: Sequence[str] = ("",)) -> None:
        self.help = help
        self.label = label
        self.values = values

    def samples(self) -> Iterator[Sample]:
        raise NotImplementedError

    def _labels(self, value: str) -> dict[str, str]:
        return {self.label: value} if self.label else {}


class Counter(Instrument):
    """A total that only grows."""

    kind = "counter"

    def __init__(self, help: str, label: str = "", values: Sequence[str] = ("",)) -> None:
        super().__init__(help, label, values)
        self._counts: dict[str, float] = dict.fromkeys(values, 0)

    def add(self, amount: float = 1, label: str = "") -> None:
        self._counts[label] += amount

    def samples(self) -> Iterator[Sample]:
        for value, count in self._counts.items():
            yield "", self._labels(value), count


class Gauge(Instrument):
    """A current value, read from a callback."""

    kind = "gauge"

    def __init__(self, help: str) -> None:
        super().__init__(help)
        self._read: Callable[[], float] = lambda: 0

    def track(self, read: Callable[[], float]) -> None:
        """Sets the callback. It runs at each scrape, so the gauge costs a step nothing."""
        self._read = read

    def samples(self) -> Iterator[Sample]:
        yield "", {}, self._read()


class Histogram(Instrument):
    """A distribution, counted in buckets whose inclusive upper limits are `bounds`."""

    kind = "histogram"

    def __init__(
        self, help: str, bounds: Sequence[float], label: str = "", values: Sequence[str] = ("",)
    ) -> None:
        super().__init__(help, label, values)
        self._bounds = bounds
        self._counts = {value: [0] * (len(bounds) + 1) for value in values}
        self._sums = dict.fromkeys(values, 0.0)

    def observe(self, amount: float, label: str = "", times: int = 1) -> None:
        self._counts[label][bisect_left(self._bounds, amount)] += times
        self._sums[label] += amount * times

    def samples(self) -> Iterator[Sample]:
        bounds = [*(f"{bound:.10g}" for bound in self._bounds), "+Inf"]
        for value, counts in self._counts.items():
            labels = self._labels(value)
            for bound, count in zip(bounds, accumulate(counts), strict=True):
                yield "_bucket", labels | {"le": bound}, count
            yield "_sum", labels, self._sums[value]
            yield "_count", labels, sum(counts)
