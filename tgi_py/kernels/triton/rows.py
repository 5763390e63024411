"""A step's short (decode) and long (prefill) rows, which are launched apart.

Then neither kind gets a grid sized for the other.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tgi_py.kernels.batch import BatchShape


class RowGroup(NamedTuple):
    """Consecutive rows that are all short or all long."""

    first: int
    num_rows: int
    max_tokens: int
    short: bool


def row_groups(shape: BatchShape) -> Iterator[RowGroup]:
    if shape.short_rows and shape.short_tokens:
        yield RowGroup(0, shape.short_rows, shape.short_tokens, short=True)
    if shape.long_tokens:
        yield RowGroup(
            shape.short_rows, shape.rows - shape.short_rows, shape.long_tokens, short=False
        )
