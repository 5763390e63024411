"""Runs one op on a back end and on the reference, with the same inputs, and compares them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch, BatchShape
from tgi_py.kernels.ops import Ops
from tgi_py.kernels.reference.ops import ReferenceOps
from tgi_py.models.self_check.trace import TRACED_TOKENS

# The error allowed, in machine epsilons of the activations' type, times the size of the value.
# One rounding costs half an epsilon. Sums also round their operands, and cuBLAS its partial sums.
POINTWISE_EPSILONS, SUM_EPSILONS = 4, 8
# fp32 is held only to fp16's epsilon, which TF32 shares: an environment variable can turn TF32 on.
_MIN_EPSILON = torch.finfo(torch.float16).eps
_NOISE_LENGTH = 65_537  # of a repeated run of random values; prime, so that no two rows are alike


class Mismatch(Exception):
    """Raised when a back end's result differs from the reference's by more than is allowed."""


class Pair(NamedTuple):
    """One argument in two copies: for the back end under test, and for the reference."""

    device: Any
    host: Any


class CheckedRow(NamedTuple):
    """A row of a test batch: the last `tokens` of a slot's first `length` positions."""

    slot: int
    length: int
    tokens: int
    adapter: int = -1


class Harness:
    """Makes inputs for both back ends and compares results. Its random values are seeded."""

    def __init__(self, ops: Ops, processors: int) -> None:
        self.ops = ops
        self.processors = processors
        kv_dtype = ops.kv_dtype if ops.kv_dtype.itemsize == 1 else torch.float32
        self.reference = ReferenceOps("cpu", torch.float32, kv_dtype, ops.block_size)
        self.generator = torch.Generator().manual_seed(0)
        self.worst = 0.0  # the largest error so far, as a share of what was allowed
        self._epsilon = max(torch.finfo(ops.dtype).eps, _MIN_EPSILON)
        self._noise = torch.randn(_NOISE_LENGTH, generator=self.generator).to(ops.dtype)

    def integers(self, stop: int, *shape: int) -> Tensor:
        return torch.randint(stop, shape, generator=self.generator, dtype=torch.int32)

    def noise(self, *shape: int, like: Tensor | None = None) -> Tensor:
        """Standard normal values that the activations' type represents exactly.

        They are fp32 on the host, or, given `like`, on the device in its type.
        """
        values = self._noise.roll(int(self.integers(_NOISE_LENGTH)))
        values = values.float() if like is None else values.to(like.dtype).to(self.ops.device)
        size = math.prod(shape)
        return values[:size].repeat(-(-size // _NOISE_LENGTH))[:size].view(shape)

    def pair(self, host: Tensor) -> Pair:
        return Pair(host.to(self.ops.device, copy=True), host)

    def on_device(self, tokens: int, *traced: Tensor) -> list[Tensor]:
        """Device buffers of noise for `tokens` tokens, with the traced strides and aliasing."""
        storages: dict[int, Tensor] = {}
        views = []
        for like in traced:
            rows, key = tokens * len(like) // TRACED_TOKENS, like.untyped_storage().data_ptr()
            if key not in storages:
                storages[key] = self.noise(rows * like.stride(0), like=like)
            shape = (rows, *like.shape[1:])
            views.append(storages[key].as_strided(shape, like.stride(), like.storage_offset()))
        return views

    def buffers(self, tokens: int, *traced: Tensor) -> list[Pair]:
        """As `on_device`, each with a copy for the reference."""
        copies: dict[int, Tensor] = {}
        views = self.on_device(tokens, *traced)
        return [Pair(view, copies.setdefault(view.data_ptr(), to_host(view))) for view in views]

    def fill(self, buffer: Pair, values: Tensor) -> None:
        """Writes `values` to both copies, rounded to the type of the device's."""
        rounded = values.to(buffer.device.dtype)
        buffer.device.copy_(rounded)
        buffer.host.copy_(rounded)

    def batch(self, rows: Sequence[CheckedRow], padding: int = 0, **tables: Tensor) -> Pair:
        """A `Batch` of `rows`, short ones first. `padding` adds one-token rows, as graphs do."""
        short_lengths = [row.tokens for row in rows if row.tokens <= SHORT_ROW]
        num_tokens = sum(row.tokens for row in rows)
        shape = BatchShape(
            tokens=num_tokens + padding,
            rows=len(rows) + padding,
            short_rows=len(short_lengths) + padding,
            short_tokens=max(short_lengths, default=0),
            long_tokens=max((row.tokens for row in rows[len(short_lengths) :]), default=0),
            outputs=0,
            adapters=any(row.adapter >= 0 for row in rows),
        )
        tokens = [(row, i) for row in rows for i in range(row.length - row.tokens, row.length)]
        lists = {
            "slots": [row.slot for row, _ in tokens] + [-1] * padding,
            "positions": [position for _, position in tokens] + [0] * padding,
            "adapters": [row.adapter for row, _ in tokens] + [-1] * padding,
            "row_starts": [0, *accumulate(row.tokens for row in rows)] + [num_tokens] * padding,
            "row_slots": [row.slot for row in rows] + [0] * padding,
            "row_lengths": [row.length for row in rows] + [0] * padding,
            "block_table": [[0]],
            "history": [[0]],
        }
        tensors = {name: torch.tensor(values, dtype=torch.int32) for name, values in lists.items()}
        fields: dict[str, Any] = tensors | tables
        return self.pair_fields(Batch(shape, window_tables={}, **fields))

    def pair_fields(self, host: Any) -> Pair:
        """A dataclass of host tensors, and its copy on the device."""
        values = {name: getattr(host, name) for name in host.__dataclass_fields__}
        moved = {name: self.pair(v).device for name, v in values.items() if isinstance(v, Tensor)}
        return Pair(replace(host, **moved), host)

    def run(self, op: str, *arguments: Any) -> None:
        """Calls an op on both back ends. An argument that is not a `Pair` goes to both as it is."""
        pairs = [arg if isinstance(arg, Pair) else Pair(arg, arg) for arg in arguments]
        getattr(self.ops, op)(*(pair.device for pair in pairs))
        getattr(self.reference, op)(*(pair.host for pair in pairs))

    def expect(
        self,
        result: Pair,
        what: str = "the output",
        epsilons: int = POINTWISE_EPSILONS,
        typical: Tensor | float = 1.0,
    ) -> None:
        """Raises `Mismatch` unless the copies agree. Integers and infinities must be equal.

        `typical` is the magnitude of the terms that were summed into a value. The tolerance scales
        with it, since the terms may cancel. Values whose `typical` is not finite are not compared.
        """
        actual, expected = to_host(result.device), result.host
        wrong = actual != expected
        if expected.is_floating_point():
            # Subnormal numbers are evenly spaced. In fp16, a strong attention sink gives some.
            smallest_normal = torch.finfo(self.ops.dtype).smallest_normal
            size = (expected.abs().nan_to_num_(posinf=0.0) + typical).clamp_(min=smallest_normal)
            allowed = size * (epsilons * self._epsilon)
            error_ratios = ((actual - expected).abs_() / allowed).nan_to_num_(math.inf, math.inf)
            error_ratios.masked_fill_(~(wrong & allowed.isfinite()), 0.0)
            self.worst = max(self.worst, float(error_ratios.max()))
            wrong = error_ratios > 1
        if wrong.any():
            first = tuple(wrong.nonzero()[0].tolist())
            raise Mismatch(
                f"{int(wrong.sum()):,} of {wrong.numel():,} values differ in {what}, such as "
                f"{actual[first].item():.6g} for {expected[first].item():.6g}"
            )


def to_host(tensor: Tensor) -> Tensor:
    """A copy, in fp32 if it holds floats."""
    copy = tensor.to("cpu", copy=True)
    return copy.float() if copy.is_floating_point() else copy
