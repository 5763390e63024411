"""`TritonOps` with the reference's arithmetic in place of each Triton kernel, for speed.

The rest is production code: buckets, graphs, staging, events, cuBLAS calls and adapter tables.
"""

import ctypes
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from tests.support.cuda.api import FakeCuda
from tgi_py.kernels.batch import Batch
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.kernels.triton.lora import Bank
from tgi_py.kernels.triton.ops import TritonOps
from tgi_py.kernels.triton.runtime import CudaRuntime
from tgi_py.kernels.triton.weights import DenseMatrix

_KERNELS = (
    *("read_tokens", "gather", "norm", "add_norm", "norm_heads", "activate", "angles"),
    *("rope_store", "attend", "penalize", "apply_token_mask", "sample", "write_tokens"),
)


class QuickOps(TritonOps):
    """For dense fp32 models without experts."""

    def __init__(self, cuda: FakeCuda, buckets: Sequence[int] | None = None) -> None:
        super().__init__(CudaRuntime(cuda.device, 1.0), torch.float32, torch.float32, buckets)
        self._cuda = cuda
        on_host = ReferenceOps(block_size=self.block_size)
        for name in _KERNELS:
            setattr(self, name, partial(cuda.launch, getattr(on_host, name)))
        self.new_cache = ReferenceOps(cuda.device, block_size=self.block_size).new_cache

    def lookup(
        self, table: DenseMatrix, ids: Tensor, out: Tensor, scale: float = 1.0, first: int = 0
    ) -> None:
        self._cuda.launch(_lookup, table.weight, ids, out, scale, first)

    def lora(self, x: Tensor, bank: Bank, batch: Batch, out: Tensor) -> None:
        self._cuda.launch(_lora, x, bank.table, batch.adapters, out)


def _lookup(table: Tensor, ids: Tensor, out: Tensor, scale: float, first: int) -> None:
    on_host = ReferenceOps()
    on_host.lookup(on_host.pack(table), ids, out, scale, first)


def _lora(x: Tensor, table: Tensor, adapters: Tensor, out: Tensor) -> None:
    """Like the real kernels, it follows the addresses that the table holds when it runs."""
    for slot in set(adapters.tolist()) - {-1}:
        tokens = adapters == slot
        for rank, start, end, a, b, gain, shift in table[slot].tolist():
            if not 0 <= start <= end <= out.shape[1]:
                raise IndexError("the adapter table is uninitialised or freed")
            if rank:
                down, up = _floats_at(a, rank, x.shape[1]), _floats_at(b, end - start, rank)
                out[tokens, start:end] += x[tokens] @ down.T @ up.T
            if gain:
                out[tokens, start:end] *= _floats_at(gain, 1, end - start)
            if shift:
                out[tokens, start:end] += _floats_at(shift, 1, end - start)


def _floats_at(address: int, rows: int, columns: int) -> Tensor:
    floats = (ctypes.c_float * (rows * columns)).from_address(address)
    return torch.frombuffer(floats, dtype=torch.float32).view(rows, columns)
