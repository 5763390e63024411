"""Control traffic between tensor-parallel ranks: rank 0 decides, and broadcasts to the others."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from tgi_py.errors import Fault, first_line
from tgi_py.protocol.load import LoadRequest
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.speculation.proposer import MAX_DRAFTS

_NUM_SCALAR_FIELDS = len(BatchRow._fields) - 1  # all but `drafts`, which is last
# Ranks join after loading, and one host may fetch its weights far more slowly than another.
_JOIN_TIMEOUT = timedelta(hours=2)


class TensorParallelGroup:
    """This shard's membership of the torch.distributed group. With one shard, it does nothing."""

    def __init__(self, load: LoadRequest, device: torch.device) -> None:
        self.is_leader = load.rank == 0
        self._single_rank = load.world_size == 1
        if self._single_rank:
            return
        try:
            dist.init_process_group(
                # Rows are broadcast from host memory, so a GPU needs gloo beside NCCL.
                "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                init_method=load.rendezvous,
                rank=load.rank,
                world_size=load.world_size,
                timeout=_JOIN_TIMEOUT,
            )
        except (RuntimeError, ValueError) as error:
            raise Fault(
                "shard-rendezvous",
                f"Shard {load.rank} could not join the others at {load.rendezvous} "
                f"({first_line(error)})",
                "check that every host reaches --master-addr, and that --master-port is free",
            ) from None

    def all_reduce_min(self, value: int) -> int:
        if self._single_rank:
            return value
        tensor = torch.tensor([value])
        dist.all_reduce(tensor, dist.ReduceOp.MIN)
        return int(tensor)

    def broadcast_rows(self, rows: Sequence[BatchRow], max_rows: int) -> Sequence[BatchRow]:
        """Returns rank 0's rows on every rank. `max_rows` is the plan's, which all ranks know."""
        if self._single_rank or not max_rows:
            return rows
        scalars = _NUM_SCALAR_FIELDS
        table = torch.zeros(max_rows, scalars + MAX_DRAFTS, dtype=torch.int32)
        for line, row in zip(table.numpy(), rows, strict=False):
            line[: scalars + len(row.drafts)] = (*row[:scalars], *row.drafts)
        dist.broadcast(table, 0)
        return [
            BatchRow(
                slot, start, num_tokens, outputs, lora_slot, tuple(drafts[: max(outputs - 1, 0)])
            )
            for slot, start, num_tokens, outputs, lora_slot, *drafts in table.tolist()
            if num_tokens
        ]

    def broadcast_features(self, features: Tensor) -> None:
        """Overwrites every rank's image features with rank 0's, on the device."""
        if not self._single_rank:
            dist.broadcast(features, 0)

    def broadcast_tokens(self, tokens: Tensor) -> None:
        """Overwrites every rank's `tokens` with those that rank 0 sampled, on the device."""
        if not self._single_rank:
            dist.broadcast(tokens, 0)
