"""Copies a GGUF file's blocks into panels, by the tables of `block_layout.moves`."""

from tgi_py.kernels.cpu.native.constants import PANEL
from tgi_py.kernels.cpu.native.language import Bytes, Ints, Scratch, kernel
from tgi_py.kernels.cpu.native.vector import cast, convert, full, load, prefetch, row, store


@kernel
def repack(
    panel: int,
    scratch: Scratch,
    data: Bytes,
    outputs: int,
    blocks: int,
    block_bytes: int,
    lines: Ints,
    num_lines: int,
    terms: Ints,
    panels: Bytes,
) -> None:
    """Fills one panel. Past the last output, it repeats that one."""
    words, out = cast(scratch, "i32"), row(panels, panel)
    for block in range(blocks):
        for lane in range(PANEL):
            source = row(data, min(panel * PANEL + lane, outputs - 1)) + block * block_bytes
            prefetch(source, 1, 192, 256)
            for word in range((block_bytes + 3) // 4):
                at = cast(source + min(4 * word, block_bytes - 4), "i32")
                store(words + (word * PANEL + lane), load(at, 1, 1))
        first = 0
        for index in range(num_lines):
            line = row(lines, index)
            value = full(line[1], "i32", 1, PANEL)
            for t in range(first, line[2]):
                term = row(terms, t)
                moved = load(words + term[0] * PANEL, 1, PANEL) << term[1] >> term[2]
                value = value ^ (moved & term[3])
            if line[0] == 4:
                store(out, value)
            elif line[0] == 2:
                store(out, convert(value, "i16"))
            else:
                store(out, convert(value, "i8"))
            first, out = line[2], out + line[0] * PANEL
