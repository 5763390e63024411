"""Feeds the metrics of the queue, the steps and the cache."""

from collections import Counter

from tgi_py.front.engine.generation import Generation
from tgi_py.front.scheduler.scheduler import ScheduledStep, Scheduler
from tgi_py.protocol.step import RowResult
from tgi_py.telemetry.metrics import Metrics


class StepMetrics:
    def __init__(self, metrics: Metrics, scheduler: Scheduler[Generation]) -> None:
        self._metrics = metrics
        metrics.queue_size.track(lambda: len(scheduler.waiting))
        metrics.batch_current_size.track(lambda: len(scheduler.running))
        metrics.batch_current_max_tokens.track(
            lambda: sum(run.sequence.max_length for run in scheduler.running)
        )
        metrics.batch_max_total_tokens.track(
            lambda: scheduler.pool.size * scheduler.capabilities.block_size
        )
        metrics.kv_cache_usage.track(lambda: scheduler.pool.held / scheduler.pool.size)

    def planned(self, step: ScheduledStep[Generation], seconds: float) -> None:
        """Call it before the admitted generations are told."""
        metrics = self._metrics
        metrics.preemption_count.add(step.preempted)
        if step.runs:
            metrics.batch_inference_count.add(1, _method(step))
            metrics.batch_concat_duration.observe(seconds, _method(step))
        if step.admitted:
            metrics.batch_next_size.observe(len(step.admitted))
            if len(step.runs) > len(step.admitted):
                metrics.batch_concat.add(1, "chunking")
        for sequence, admit in zip(step.admitted, step.plan.admits, strict=True):
            if not sequence.owner.started_at:
                metrics.request_input_length.observe(admit.prompt_length)
                metrics.request_max_new_tokens.observe(sequence.owner.max_new_tokens)
                metrics.prefix_cache_query_tokens.add(admit.prompt_length)
                metrics.prefix_cache_hit_tokens.add(admit.num_cached_tokens)

    def tokens(self, news: list[tuple[Generation, RowResult]], drafted: int, now: float) -> None:
        """Call it before the rows are delivered. Equal values are observed in one go."""
        metrics = self._metrics
        metrics.speculation_drafted_tokens.add(drafted)
        alike = Counter(
            [(g.last_token_at, len(row.tokens), row.accepted_drafts) for g, row in news]
        )
        for (last_token_at, count, accepted), rows in alike.items():
            if count:
                metrics.request_skipped_tokens.observe(accepted, times=rows)
                metrics.speculation_accepted_tokens.add(accepted * rows)
            if count and last_token_at:
                each = (now - last_token_at) / count
                metrics.request_inter_token_duration.observe(each, times=count * rows)

    def landed(
        self,
        step: ScheduledStep[Generation],
        total: float,
        shard: float,
        commit: float,
        text: float,
    ) -> None:
        if step.runs:
            metrics, method = self._metrics, _method(step)
            metrics.batch_inference_success.add(1, method)
            metrics.batch_inference_duration.observe(total + text, method)
            metrics.batch_forward_duration.observe(shard, method)
            metrics.batch_filter_duration.observe(commit, method)
            metrics.batch_decode_duration.observe(text, method)

    def lost(self, step: ScheduledStep[Generation]) -> None:
        if step.runs:
            self._metrics.batch_inference_failure.add(1, _method(step))

    def finished(self, done: Generation) -> None:
        metrics, inference = self._metrics, done.finished_at - done.started_at
        metrics.request_queue_duration.observe(done.started_at - done.queued_at)
        metrics.request_inference_duration.observe(inference)
        metrics.request_generated_tokens.observe(done.generated)
        metrics.request_time_to_first_token_duration.observe(done.first_token_at - done.queued_at)
        metrics.request_mean_time_per_token_duration.observe(inference / max(1, done.generated))


def _method(step: ScheduledStep[Generation]) -> str:
    return "prefill" if step.prompt_tokens else "decode"
