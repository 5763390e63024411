"""Compile-time constants of the kernels."""

from typing import Any

STRIP = 64  # a matmul task's output columns
BLOCK = 32  # tokens in a KV block
SEGMENT = 256  # positions for which attention makes one partial result
INPUT_GROUP = 32  # inputs that share a scale when they are quantised to 8 bits
INPUT_GROUP_WORDS = INPUT_GROUP // 4 + 3  # their bytes, and three words of scale and offsets
TILE_ROWS = 6  # the most input rows in a tile
INTEGER_ROWS = 5  # the same for `int8` and `int4`, whose products need spare registers
WIDENING_ROWS = 4  # and for the other integer tiles, which hold fp32 sums in registers too
STAGED_ROWS = 96  # the most input rows that share unpacked weights
STAGED_WORDS = 4096  # of weights unpacked at a time: half of an L1 cache
COMPACT_LINE = 96  # bytes of a panel of 12-bit bf16 weights, for 4 inputs
RANK_TILE = 8  # an adapter's ranks that are computed at once
UNROLL = 4  # steps along the inputs in each iteration of a tile's loop
LINE_WORDS = 16  # 32-bit words in a cache line

# The compiler replaces the rest. These come from `CpuTarget`:
LANES: Any = None
PANEL: Any = None
TILE_PANELS: Any = None
TILE_KEYS: Any = None
STREAMS: Any = None
PREFETCH_BYTES: Any = None
FAST_SUBNORMALS: Any = None
ISA: Any = None
DOT: Any = None
WORD_DOT: Any = None

# These come from the compilation unit. KIND is the element type of its weights, cache or adapters:
# a key of `emit.ELEMENTS`, or for quantised weights "i8", "e4m3", "nibble" or "table"; or the
# name of a GGUF block format.
KIND: Any = None
# How a matrix is multiplied: "dense", "compact" or "dequantizing" in fp32, "words" in 16-bit
# integers, and "integer" or "blocks" in 8-bit integers.
METHOD: Any = None
STAGES: Any = None  # whether many rows share unpacked weights: see `staged`

# These describe a block format, and come from `block_layout`. A span is INPUT_GROUP inputs, and a
# quad is four.
BLOCK_DOT: Any = None  # DOT, for this format's codes
BLOCK_SPANS: Any = None
HEADER_BYTES: Any = None  # a block's scale and offset, for each output
SPAN_GROUPS: Any = None
SPAN_BYTES: Any = None  # for each output
SPAN_PREFETCHES: Any = None  # of 8 bytes for each output, to cover a span
SUB_LINES: Any = None  # of subscales and suboffsets, in a span
RUN_QUADS: Any = None  # summed before the sums are widened
LOW_BITS: Any = None
HIGH_BITS: Any = None
HAS_TABLE: Any = None
HAS_OFFSETS: Any = None
EXPONENT_SCALE: Any = None
CODE_ZERO: Any = None
SUBSCALE_ZERO: Any = None
