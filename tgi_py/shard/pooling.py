"""Gives the rows of pooling requests their embeddings or logits, after a step's forward pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tgi_py.models.decoder import Decoder
from tgi_py.protocol.step import NO_ADAPTER
from tgi_py.shard.model_runner import ModelRunner
from tgi_py.shard.request_state import ActiveRow
from tgi_py.shard.transfer import download, upload
from tgi_py.specs.pooling import Pooling
from tgi_py.specs.spec import DecoderSpec

Span = tuple[int, int]  # of a step's tokens, which pool to one vector


def pool_rows(model_runner: ModelRunner, rows: Sequence[ActiveRow]) -> dict[int, Tensor]:
    """Host tensors by index in the plan, which are valid once the step's event has completed."""
    model = cast(Decoder, model_runner.model)  # no other takes a pooling request
    # Rows are pooled together if they share an adapter, and both or neither skip the dense layers.
    groups: dict[tuple[int, bool], dict[int, list[Span]]] = defaultdict(dict)
    for active in rows:
        params = active.request.admit.pooling
        if params and (spans := _spans(model.spec, active)):
            groups[active.row.adapter_slot, not params.per_token][active.plan_index] = spans
    results: dict[int, Tensor] = {}
    for (adapter_slot, dense), by_row in groups.items():
        joined = [span for spans in by_row.values() for span in spans]
        values = download(model.ops.runtime, _pool(model_runner, joined, adapter_slot, dense))
        results.update(zip(by_row, values.split(list(map(len, by_row.values()))), strict=True))
    return results


def warm_up_pooler(model_runner: ModelRunner, num_tokens: int, adapters: bool) -> None:
    """Runs each size of launch that the pooler has kernels for, up to its largest."""
    model = model_runner.model
    if not (isinstance(model, Decoder) and model.pooler):
        return
    task = model.spec.task
    most = min(num_tokens, len(model_runner.tokens)) if task.pooling else num_tokens
    for count in {min(1 << power, most) for power in range(most.bit_length() + 1)}:
        for adapter_slot in (NO_ADAPTER, 0)[: 1 + adapters]:
            _pool(model_runner, [(0, 1)] * count, adapter_slot, dense=True)
    _pool(model_runner, [(0, 1)] * num_tokens, NO_ADAPTER, dense=False)


def _spans(spec: DecoderSpec, active: ActiveRow) -> list[Span]:
    admit, row, pooling = active.request.admit, active.row, spec.task.pooling
    assert admit.pooling is not None
    first, end = active.first_token, active.first_token + row.num_tokens
    if admit.pooling.per_token or pooling is None:
        return [(token, token + 1) for token in range(first, end)]
    if pooling is Pooling.LAST_TOKEN:  # the only pooling whose prompt may come in chunks
        token = first + len(admit.tokens) - 1 - admit.pooling.num_padding - row.start
        return [(token, token + 1)] if first <= token < end else []
    first += admit.pooling.num_skipped
    return [(first, first + 1 if pooling is Pooling.CLS else end)]


def _pool(model_runner: ModelRunner, spans: list[Span], adapter_slot: int, dense: bool) -> Tensor:
    model, runtime = cast(Decoder, model_runner.model), model_runner.ops.runtime
    _, batch = model_runner.inputs.span_batch(0, len(spans), adapter_slot)
    if not (dense and (answers := model.spec.pooler.answer_tokens)):
        return model.pool(upload(runtime, spans), batch, dense)
    logits = model_runner.logits[: len(spans)]  # the sampler has already queued its use of them
    model.logits(upload(runtime, [start for start, _ in spans]), batch, logits)
    yes, *no = (logits[:, token : token + 1] for token in answers)
    return torch.sub(yes, no[0] if no else 0)
