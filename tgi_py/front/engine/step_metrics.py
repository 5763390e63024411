"""Updates the Prometheus metrics of the queue, the steps and the KV cache."""

from collections import Counter

from tgi_py.front.engine.generation import Generation
from tgi_py.front.scheduler.scheduler import ScheduledStep, Scheduler
from tgi_py.protocol.step import RowResult
from tgi_py.telemetry.metrics import Metrics


class StepMetrics:
    """Turns the events of the step loop into metrics. Gauges read the scheduler at each scrape."""

    def __init__(self, metrics: Metrics, scheduler: Scheduler[Generation]) -> None:
        self._metrics = metrics
        metrics.queue_size.track(lambda: len(scheduler.waiting) + len(scheduler.images))
        metrics.batch_current_size.track(lambda: len(scheduler.running))
        metrics.batch_current_max_tokens.track(
            lambda: sum(run.sequence.max_length for run in scheduler.running)
        )
        metrics.batch_max_total_tokens.track(lambda: scheduler.kv_cache.capacity)
        metrics.kv_cache_usage.track(lambda: scheduler.kv_cache.usage)
        metrics.image_cache_bytes.track(lambda: scheduler.images.resident_bytes)

    def record_plan(self, step: ScheduledStep[Generation], seconds: float) -> None:
        """Call it before `Generation.mark_admitted`, or first admissions are not counted."""
        metrics = self._metrics
        metrics.preemption_count.add(step.preempted)
        metrics.prefix_cache_recomputed_tokens.add(step.num_recomputed_tokens)
        if step.rows:
            metrics.batch_inference_count.add(1, _method(step))
            metrics.batch_concat_duration.observe(seconds, _method(step))
        if step.admitted:
            metrics.batch_next_size.observe(len(step.admitted))
            if len(step.rows) > len(step.admitted):
                metrics.batch_concat.add(1, "chunking")
        for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
            if not sequence.owner.started_at:
                metrics.request_input_length.observe(admit.prompt_length)
                metrics.request_max_new_tokens.observe(sequence.owner.max_new_tokens)
                metrics.prefix_cache_query_tokens.add(admit.prompt_length)
                metrics.prefix_cache_hit_tokens.add(admit.num_cached_tokens)
                if num_images := len(admit.images):
                    metrics.image_cache_query_count.add(num_images)
                    num_hits = max(num_images - sequence.num_images_encoded, 0)
                    metrics.image_cache_hit_count.add(num_hits)

    def record_tokens(
        self, outputs: list[tuple[Generation, RowResult]], num_draft_tokens: int, now: float
    ) -> None:
        """Call it before `Generation.deliver`, which overwrites `last_token_at`."""
        metrics = self._metrics
        metrics.speculation_drafted_tokens.add(num_draft_tokens)
        # Most rows of a step have equal values, so each distinct value is observed once.
        row_counts = Counter(
            [(g.last_token_at, len(row.tokens), row.accepted_drafts) for g, row in outputs]
        )
        for (last_token_at, num_tokens, num_accepted), num_rows in row_counts.items():
            if num_tokens:
                metrics.request_skipped_tokens.observe(num_accepted, times=num_rows)
                metrics.speculation_accepted_tokens.add(num_accepted * num_rows)
            if num_tokens and last_token_at:
                seconds_per_token = (now - last_token_at) / num_tokens
                metrics.request_inter_token_duration.observe(
                    seconds_per_token, times=num_tokens * num_rows
                )

    def record_result(
        self,
        step: ScheduledStep[Generation],
        round_trip_seconds: float,
        forward_seconds: float,
        commit_seconds: float,
        detokenize_seconds: float,
    ) -> None:
        if step.rows:
            metrics, method = self._metrics, _method(step)
            metrics.batch_inference_success.add(1, method)
            metrics.batch_inference_duration.observe(
                round_trip_seconds + detokenize_seconds, method
            )
            metrics.batch_forward_duration.observe(forward_seconds, method)
            metrics.batch_filter_duration.observe(commit_seconds, method)
            metrics.batch_decode_duration.observe(detokenize_seconds, method)

    def record_lost_step(self, step: ScheduledStep[Generation]) -> None:
        if step.rows:
            self._metrics.batch_inference_failure.add(1, _method(step))

    def record_finished(self, generation: Generation) -> None:
        metrics, inference_seconds = self._metrics, generation.finished_at - generation.started_at
        metrics.request_queue_duration.observe(generation.started_at - generation.queued_at)
        metrics.request_inference_duration.observe(inference_seconds)
        if generation.request.pooling:
            return
        metrics.request_generated_tokens.observe(generation.generated)
        metrics.request_time_to_first_token_duration.observe(
            generation.first_token_at - generation.queued_at
        )
        metrics.request_mean_time_per_token_duration.observe(
            inference_seconds / max(1, generation.generated)
        )


def _method(step: ScheduledStep[Generation]) -> str:
    """The step's `method` label, as TGI names it."""
    return "prefill" if step.num_prefill_tokens else "decode"
