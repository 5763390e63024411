"""What kernels know when they are compiled."""

from typing import Any

STRIP = 64  # a task's columns of a matrix
BLOCK = 32  # tokens in a KV block
SEGMENT = 256  # attention sums this many positions apart, then joins the sums in order
SPAN = 32  # inputs that share a scale when they are rounded to 8 bits
SPAN_WORDS = SPAN // 4 + 2  # their bytes, then the scale and an offset
TILE_ROWS = 6  # the most rows that meet a matrix at once
INTEGER_ROWS = 4  # the same for integer sums, which need twice the registers
RANKS = 8  # an adapter's ranks that are computed at once
AHEAD = 4096  # bytes between the weights in use and those being fetched
UNROLL = 4  # steps along the inputs in each turn of a tile's loop
LINE = 16  # 32-bit words in a cache line

# The compiler replaces the rest. These come from `Target`:
LANES: Any = None
PANEL: Any = None
TILE_PANELS: Any = None
TILE_KEYS: Any = None
STREAMS: Any = None
ISA: Any = None
DOT: Any = None
WORD_DOT: Any = None

# And this is how the weights, cache or adapters of one variant of the kernels are stored: a
# kind of `vector`, or for quantised weights "i8", "e4m3", "nibble" or "table".
KIND: Any = None
METHOD: Any = None  # of multiplying by a matrix: "dense", "dequantizing" or "integer"
