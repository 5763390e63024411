"""Seeded inputs that are the same for a back end and for the reference it is compared with."""

import math
from itertools import accumulate

import torch

from tgi_py.kernels.batch import SHORT_ROW, Batch, BatchShape, SamplingBatch, SamplingField
from tgi_py.kernels.operands import Code, Quantized

MARGIN = 16
MOST_TOKENS = 1024
NEUTRAL = {"top_p": 1.0, "typical_p": 1.0, "repetition": 1.0}


class Rig:
    """Activations are strided views in a frame of NaN, which shows stray reads and writes."""

    def __init__(self, ops, precision, aligned=True):
        self.ops = ops
        self.offset = 0 if aligned else 1  # elements before each row; it makes strides odd too
        self.precision = precision  # of the back end under test: both sides get its rounding
        self.generator = torch.Generator().manual_seed(0)
        self.frames = []
        self.caches = []
        self.mixed_graphs = False  # whether a batch's shape is that of a graph for any mix of rows

    def host(self, *shape, scale=1.0):
        return (torch.randn(shape, generator=self.generator) * scale).to(self.precision).float()

    def integers(self, high, *shape):
        return torch.randint(high, shape, generator=self.generator, dtype=torch.int32)

    def put(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.ops.device, copy=True)

    def ints(self, values):
        return self.put(values, torch.int32)

    def empty(self, rows, width, dtype=None):
        shape = (rows + 1, self.offset + width + MARGIN)
        frame = self.put(torch.full(shape, math.nan), dtype or self.ops.dtype)
        self.frames.append(frame)
        return frame[:rows, self.offset : -MARGIN]

    def random(self, rows, width, dtype=None, scale=1.0):
        return self.empty(rows, width, dtype).copy_(self.host(rows, width, scale=scale))

    def frames_intact(self):
        edges = (edge for f in self.frames for edge in (f[-1], f[:, : self.offset], f[:, -MARGIN:]))
        return all(edge.isnan().all() for edge in edges)

    def quantized(self, code, outputs, width, group, zeros=False, scales=torch.float16, **more):
        packed = code in (Code.INT4, Code.TABLE4)
        codes = self.integers(256, outputs, width // 2 if packed else width).to(torch.uint8)
        if code is Code.FP8:
            codes[codes & 127 == 127] = 0  # NaN
        if code is Code.INT8:
            codes[codes == 128] = 0  # no quantiser emits -128
        spread = {Code.INT8: 64, Code.INT4: 5, Code.TABLE4: 1, Code.FP8: 100}[code]
        shape = (outputs, width // group)
        return Quantized(
            code,
            codes,
            (self.host(*shape) / spread / math.sqrt(width)).to(scales),
            group,
            zeros=self.integers(16, *shape).to(torch.uint8) if zeros else None,
            table=self.host(16) if code is Code.TABLE4 else None,
            **more,
        )

    def cache(self, block_table, kv_heads, head_size):
        """All NaN, with one block more than the table names."""
        cache = self.ops.new_cache(block_table.numel() + 1, kv_heads, head_size)
        self.caches.append(cache)
        for tensor in cache.tensors:
            tensor.view(torch.uint8).fill_(255)
        return cache

    def block_table(self, slots, tokens):
        """Shuffled pages."""
        width = math.ceil(tokens / self.ops.block_size) + 1
        order = torch.randperm(slots * width, generator=torch.Generator().manual_seed(1))
        return self.ints(order.view(slots, width) + 1)

    def batch(self, rows, block_table=None, adapters=None, padding=2):
        """`rows` are (slot, tokens before, new tokens), the short ones first."""
        counts = [new for _, _, new in rows]
        short = [count for count in counts if count <= SHORT_ROW]
        long = counts[len(short) :]
        tokens = sum(counts) + padding
        shape = BatchShape(
            tokens=tokens,
            rows=len(rows) + padding,
            short_rows=len(short) + (0 if long else padding),
            short_tokens=max(short, default=0),
            long_tokens=max(long, default=0),
            outputs=tokens,
            adapters=adapters is not None,
        )

        if self.mixed_graphs:
            long_tokens = tokens if tokens > SHORT_ROW else 0
            shape = shape._replace(
                short_rows=shape.rows, short_tokens=SHORT_ROW, long_tokens=long_tokens
            )

        def by_token(values):
            return [v for v, n in zip(values, counts, strict=True) for _ in range(n)]

        slots = [slot for slot, _, _ in rows]
        positions = [before + i for _, before, new in rows for i in range(new)]
        return Batch(
            shape,
            slots=self.ints(by_token(slots) + [-1] * padding),
            positions=self.ints(positions + [0] * padding),
            adapters=self.ints(by_token(adapters or [-1] * len(rows)) + [-1] * padding),
            row_starts=self.ints([0, *accumulate(counts + [0] * padding)]),
            row_slots=self.ints(slots + [0] * padding),
            row_lengths=self.ints([before + new for _, before, new in rows] + [0] * padding),
            block_table=self.block_table(8, MOST_TOKENS) if block_table is None else block_table,
            history=self.ints(self.integers(1000, 8, MOST_TOKENS + 1)),
        )

    def sampling_batch(
        self, sampling_params, slots=None, lengths=None, penalty_start=None, vocabulary=50
    ):
        """`sampling_params` has a dict for each row, by the lower-case names of `SamplingField`."""
        rows = len(sampling_params)
        values = [
            [(NEUTRAL | row).get(field.name.lower(), 0.0) for field in SamplingField]
            for row in sampling_params
        ]
        return SamplingBatch(
            sampling_params=self.put(values, torch.float32),
            slots=self.ints(slots or [0] * rows),
            lengths=self.ints(lengths or [1] * rows),
            penalty_start=self.ints(penalty_start or [0] * rows),
            history=self.ints(self.integers(vocabulary, 8, MOST_TOKENS + 1)),
        )
