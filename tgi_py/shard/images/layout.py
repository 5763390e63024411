"""What a prompt's images mean for each of its positions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_py.protocol.media import ImageSpan, bidirectional_ranges
from tgi_py.protocol.step import Admit
from tgi_py.specs.vision.spec import VisionSpec

Ints = NDArray[np.int32]


@dataclass(slots=True)
class _PlacedImage:
    positions: Ints  # of its image tokens, which take the rows of `features` in order
    features: Tensor | None  # None on the ranks that have no tower


class PromptLayout:
    """One sequence's images, M-RoPE positions and bidirectional ranges, on the host."""

    def __init__(self, vision: VisionSpec, admit: Admit, features: Sequence[Tensor | None]) -> None:
        self._ranges = bidirectional_ranges(
            vision.span_attention, admit.images, admit.prompt_length
        )
        self._images = [
            _PlacedImage(_image_positions(admit.tokens, span, vision.image_token_id), rows)
            for span, rows in zip(admit.images, features, strict=True)
        ]
        self._rope_offsets = _rope_offsets(admit.images) if vision.mrope else None

    def is_text(self, start: int, end: int) -> bool:
        """Whether the positions [start, end) have no image token, and none that sees ahead.

        Rows come in order, so it also lets go of the features of the images before `start`.
        """
        images = self._images
        while images and images[0].positions[-1] < start:
            del images[0]
        if images and images[0].positions[0] < end:
            return False
        return not any(start < each.stop and each.start < end for each in self._ranges)

    def image_rows(self, start: int, end: int) -> Iterator[tuple[Ints, Tensor | None]]:
        """For each image with tokens in [start, end): their indices from `start`, and features."""
        for image in self._images:
            first, stop = map(int, image.positions.searchsorted((start, end)))
            if first < stop:
                features = None if image.features is None else image.features[first:stop]
                yield image.positions[first:stop] - start, features

    def see_ahead(self, start: int, last_visible: Ints) -> None:
        """Raises the causal `last_visible` of a row at `start`, within the ranges."""
        end = start + len(last_visible)
        for each in self._ranges:
            if start < each.stop and each.start < end:
                assert each.stop <= end, "a row ends among tokens that see each other"
                last_visible[max(each.start - start, 0) : each.stop - start] = each.stop - 1

    def rope_offsets(self, start: int, end: int) -> Ints:
        """[end - start, 3], for `Batch.rope_offsets`."""
        assert self._rope_offsets is not None
        return self._rope_offsets.take(range(start, end), axis=0, mode="clip")


def _image_positions(tokens: list[int], span: ImageSpan, image_token_id: int) -> Ints:
    is_image = np.equal(tokens[span.start : span.end], image_token_id)
    return (span.start + np.flatnonzero(is_image)).astype(np.int32)


def _rope_offsets(spans: tuple[ImageSpan, ...]) -> Ints:
    """Each position's (time, row, column) less its index. The last row holds for all later ones.

    An image that starts at RoPE position p has (p, p + row, p + column), and the text after it
    resumes past the largest of those.
    """
    offsets = np.zeros((spans[-1].end + 1, 3), np.int32)
    for span in spans:
        (rows, columns), index = span.grid, np.arange(span.end - span.start)
        in_image = np.stack([0 * index, index // columns, index % columns], axis=1)
        offsets[span.start : span.end] += in_image - index[:, None]
        offsets[span.end :] += max(rows, columns) - len(index)
    return offsets
