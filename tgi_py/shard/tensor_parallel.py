"""The ranks' own traffic, on torch.distributed: rank 0 decides, and tells the others."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tgi_py.errors import Fault
from tgi_py.protocol.load import LoadRequest
from tgi_py.shard.inputs import Row
from tgi_py.shard.speculation.ngram import MAX_DRAFTS

_FIELDS = len(Row._fields) - 1  # before the drafts
# Ranks join after loading, and one host may fetch its weights far more slowly than another.
_PATIENCE = timedelta(hours=2)


class TensorParallelGroup:
    """All of it does nothing for a shard that is alone."""

    def __init__(self, load: LoadRequest, device: torch.device) -> None:
        self.leads = load.rank == 0
        self._alone = load.world_size == 1
        if self._alone:
            return
        try:
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                init_method=load.rendezvous,
                rank=load.rank,
                world_size=load.world_size,
                timeout=_PATIENCE,
            )
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().split("\n")[0]
            raise Fault(
                "shard-rendezvous",
                f"Shard {load.rank} could not join the others at {load.rendezvous} ({reason})",
                "check that every host reaches --master-addr, and that --master-port is free",
            ) from None

    def least(self, value: int) -> int:
        if self._alone:
            return value
        tensor = torch.tensor([value])
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def share_rows(self, rows: Sequence[Row], most: int) -> Sequence[Row]:
        """Rank 0's rows, of which there are at most `most`."""
        if self._alone or not most:
            return rows
        table = torch.zeros(most, _FIELDS + MAX_DRAFTS, dtype=torch.int32)
        for line, row in zip(table.numpy(), rows, strict=False):
            line[: _FIELDS + len(row.drafts)] = (*row[:_FIELDS], *row.drafts)
        dist.broadcast(table, 0)
        return [
            Row(slot, start, count, outputs, adapter, tuple(drafts[: max(outputs - 1, 0)]))
            for slot, start, count, outputs, adapter, *drafts in table.tolist()
            if count
        ]

    def share_tokens(self, tokens: Tensor) -> None:
        if not self._alone:
            dist.broadcast(tokens, 0)
