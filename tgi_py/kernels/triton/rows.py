"""Short and long rows are launched apart, so that neither gets a grid sized for the other."""

from collections.abc import Iterator
from typing import NamedTuple

from tgi_py.kernels.batch import BatchShape


class Rows(NamedTuple):
    first: int
    number: int
    most_tokens: int
    short: bool


def row_groups(shape: BatchShape) -> Iterator[Rows]:
    if shape.short_rows and shape.short_tokens:
        yield Rows(0, shape.short_rows, shape.short_tokens, short=True)
    if shape.long_tokens:
        yield Rows(shape.short_rows, shape.rows - shape.short_rows, shape.long_tokens, short=False)
