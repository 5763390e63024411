"""The server's Prometheus metrics, and their text and JSON formats."""

from collections.abc import Iterator
from typing import Any

from tgi_py.settings.modes import MODES
from tgi_py.telemetry import logs
from tgi_py.telemetry.instruments import Counter, Gauge, Histogram, Instrument

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_METHOD = ("method", ("prefill", "decode"))
_FAILURES = (
    *("validation", "overloaded", "template", "generation", "incomplete", "dropped"),
    *("download_adapter", "load_adapter", "offload_adapter"),
)


class Metrics:
    """Every metric of the server, as an attribute.

    A metric is exported under its attribute's name, with the mode's prefix and renames (TGI's
    or LoRAX's). Renaming an attribute therefore renames a public metric.
    """

    def __init__(self, mode: str, max_input_tokens: int, max_total_tokens: int) -> None:
        self._mode = MODES[mode]
        input_buckets, total_buckets = (
            _linear_buckets(max_input_tokens),
            _linear_buckets(max_total_tokens),
        )

        self.request_count = Counter("Requests received")
        self.request_success = Counter("Requests that finished")
        self.request_failure = Counter("Requests that failed or were left", "err", _FAILURES)
        self.request_duration = Histogram("Seconds from arrival to the last token", _SECONDS)
        self.request_validation_duration = Histogram("Seconds to check and tokenise", _SECONDS)
        self.request_queue_duration = Histogram("Seconds spent in the queue", _SECONDS)
        self.request_inference_duration = Histogram("Seconds from queue to last token", _SECONDS)
        self.request_mean_time_per_token_duration = Histogram(
            "Seconds of inference for each token of a request", _SECONDS
        )
        self.request_time_to_first_token_duration = Histogram(
            "Seconds from joining the queue to the first token", _SECONDS
        )
        self.request_inter_token_duration = Histogram("Seconds between two tokens", _SECONDS)
        self.request_input_length = Histogram("Tokens in a prompt", input_buckets)
        self.request_generated_tokens = Histogram("Tokens generated for a request", total_buckets)
        self.request_max_new_tokens = Histogram("Tokens that a request allowed", total_buckets)
        self.request_skipped_tokens = Histogram("Drafts accepted for a row in a step", range(16))

        self.queue_size = Gauge("Requests waiting")
        self.batch_current_size = Gauge("Requests running")
        self.batch_current_max_tokens = Gauge("Tokens that the running requests may reach")
        self.batch_max_total_tokens = Gauge("Tokens that the KV cache can hold")
        self.batch_next_size = Histogram("Requests admitted in one step", range(1, 1025))
        self.batch_concat = Counter(
            "Steps in which requests joined running ones",
            "reason",
            ("backpressure", "wait_exceeded", "chunking"),
        )
        self.batch_inference_count = Counter("Steps begun; prefill if one has a prompt", *_METHOD)
        self.batch_inference_success = Counter("Steps that finished", *_METHOD)
        self.batch_inference_failure = Counter("Steps lost with a shard", *_METHOD)
        self.batch_inference_duration = Histogram("Seconds a step took in all", _SECONDS, *_METHOD)
        self.batch_forward_duration = Histogram("Seconds of it in the shard", _SECONDS, *_METHOD)
        self.batch_decode_duration = Histogram("Seconds to make its text", _SECONDS, *_METHOD)
        self.batch_filter_duration = Histogram("Seconds to commit its result", _SECONDS, *_METHOD)
        self.batch_concat_duration = Histogram("Seconds to plan it", _SECONDS, *_METHOD)

        self.kv_cache_usage = Gauge("Share of the KV cache held by running requests, from 0 to 1")
        self.prefix_cache_query_tokens = Counter("Prompt tokens looked up in the prefix cache")
        self.prefix_cache_hit_tokens = Counter("Prompt tokens found there")
        self.prefix_cache_recomputed_tokens = Counter(
            "Tokens seen before, but computed again for lack of a state snapshot or a window's KV"
        )
        self.preemption_count = Counter("Requests sent back to the queue for lack of KV cache")
        self.speculation_drafted_tokens = Counter("Tokens drafted")
        self.speculation_accepted_tokens = Counter("Drafts accepted")
        self.image_cache_query_count = Counter("Images in the requests that started")
        self.image_cache_hit_count = Counter(
            "Those that needed no encoding: in the image cache, or within a prefix hit"
        )
        self.image_cache_bytes = Gauge("Bytes of encoded images that are kept")
        self.image_encode_count = Counter("Images that the vision tower encoded")
        self.image_encode_failure = Counter("Images that it failed on")
        self.image_encode_duration = Histogram(
            "Seconds to encode an image, with the steps between its slices", _SECONDS
        )
        self.shard_restart_count = Counter("Restarts of the shards")
        self.log_dropped_lines = Counter("Log lines dropped, since standard error was blocked")

    def instruments(self) -> Iterator[tuple[str, Instrument]]:
        """Each metric with its full name."""
        self.log_dropped_lines.add(logs.take_num_dropped())
        renamed = self._mode.metric_names
        for name, instrument in vars(self).items():
            if isinstance(instrument, Instrument):
                yield f"{self._mode.metric_prefix}_{renamed.get(name, name)}", instrument

    def render(self) -> str:
        """Prometheus's text format."""
        lines = []
        for name, instrument in self.instruments():
            lines += [f"# HELP {name} {instrument.help}", f"# TYPE {name} {instrument.kind}"]
            for suffix, labels, value in instrument.samples():
                pairs = ",".join(f'{key}="{text}"' for key, text in labels.items())
                lines.append(f"{name}{suffix}{f'{{{pairs}}}' if pairs else ''} {value}")
        return "\n".join(lines) + "\n"

    def as_json(self) -> dict[str, Any]:
        """The same samples, for LoRAX's clients that ask for JSON."""
        return {
            name: {
                "type": instrument.kind,
                "data": [
                    {"key": name + suffix, "labels": labels, "value": value}
                    for suffix, labels, value in instrument.samples()
                ],
            }
            for name, instrument in self.instruments()
        }


def _linear_buckets(max_value: int) -> list[float]:
    return [max_value * step / 100 for step in range(1, 101)]
