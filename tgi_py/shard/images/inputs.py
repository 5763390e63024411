"""The static buffers through which images enter a step of the decoder."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch, ImageRows
from tgi_py.kernels.ops import Ops
from tgi_py.models.model import LoadedModel
from tgi_py.models.transformers_model import TransformersModel
from tgi_py.protocol.step import Admit
from tgi_py.shard.images.cache import ImageCache
from tgi_py.shard.images.layout import PromptLayout
from tgi_py.shard.inputs import BatchRow
from tgi_py.shard.transfer import upload, upload_floats
from tgi_py.specs.vision.spec import SpanAttention, VisionSpec


class ImageInputs:
    """Fills the image fields of a `Batch`, on every rank. While no slot has an image, it is idle.

    It fills the last row of `history` with the id to look up for an image's tokens. `broadcast`
    overwrites a tensor with that of rank 0, which alone has the features.
    """

    def __init__(
        self,
        ops: Ops,
        vision: VisionSpec,
        max_tokens: int,
        history: Tensor,
        broadcast: Callable[[Tensor], None],
    ) -> None:
        self._runtime, self._vision = ops.runtime, vision
        self._pad_row, self._broadcast = len(history) - 1, broadcast
        history[self._pad_row].fill_(vision.per_layer_token_id or 0)
        self._layouts: dict[int, PromptLayout] = {}  # by slot, for the sequences with images

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(max_tokens, *shape, dtype=dtype, device=ops.device)

        self._features = torch.empty(max_tokens, vision.width, dtype=ops.dtype, device=ops.device)
        self._is_text, self._token_slots = zeros(1, dtype=torch.float32), zeros()
        sees_ahead = vision.span_attention is not SpanAttention.CAUSAL
        self._last_visible = zeros() if sees_ahead else None
        self._rope_offsets = zeros(3) if vision.mrope else None
        self._num_rope_offsets = 0  # the leading rows of that buffer that may not be 0

    def admit(self, admit: Admit, cache: ImageCache | None) -> None:
        """Only rank 0 has a `cache`. The slot holds its features, so they may be evicted now."""
        self.free(admit.slot)
        if admit.images:
            features = cache.features(admit) if cache else [None] * len(admit.images)
            self._layouts[admit.slot] = PromptLayout(self._vision, admit, features)

    def free(self, slot: int) -> None:
        self._layouts.pop(slot, None)

    def fill(self, rows: Sequence[BatchRow]) -> bool:
        """Writes what a step's rows need, and returns the `images` of its shape."""
        if not (self._layouts or self._num_rope_offsets):
            return False
        placed, num_tokens = [], 0  # each row that has a layout, with its first token in the batch
        for row in rows:
            if layout := self._layouts.get(row.slot):
                placed.append((layout, row.start, row.start + row.num_tokens, num_tokens))
            num_tokens += row.num_tokens
        if self._rope_offsets is not None:
            offsets = np.zeros((max(num_tokens, self._num_rope_offsets), 3), np.int32)
            for layout, start, end, first in placed:
                offsets[first : first + end - start] = layout.rope_offsets(start, end)
            upload(self._runtime, offsets, out=self._rope_offsets[: len(offsets)])
            self._num_rope_offsets = num_tokens if placed else 0
        placed = [each for each in placed if not each[0].is_text(each[1], each[2])]
        if not placed:
            return False

        slots = np.repeat([row.slot for row in rows], [row.num_tokens for row in rows])
        last_visible = np.concatenate(
            [np.arange(row.start, row.start + row.num_tokens, dtype=np.int32) for row in rows]
        )
        features = self._features[:num_tokens].zero_()
        for layout, start, end, first in placed:
            layout.see_ahead(start, last_visible[first : first + end - start])
            for indices, image_features in layout.image_rows(start, end):
                slots[first + indices] = self._pad_row
                if image_features is not None:
                    features[upload(self._runtime, first + indices)] = image_features
        self._broadcast(features)
        upload(self._runtime, slots, out=self._token_slots[:num_tokens])
        self._is_text[:num_tokens, 0] = upload_floats(self._runtime, slots != self._pad_row)
        if self._last_visible is not None:
            upload(self._runtime, last_visible, out=self._last_visible[:num_tokens])
        return True

    def extend(self, batch: Batch) -> Batch:
        """The batch with these buffers, cut to its shape."""
        tokens = slice(batch.shape.tokens)
        if self._rope_offsets is not None:
            batch = replace(batch, rope_offsets=self._rope_offsets[tokens])
        if not batch.shape.images:
            return batch
        images = ImageRows(self._features[tokens], self._is_text[tokens], self._token_slots[tokens])
        last_visible = None if self._last_visible is None else self._last_visible[tokens]
        return replace(batch, images=images, last_visible=last_visible)


class FallbackImageInputs:
    """As `ImageInputs`, for a model that transformers runs."""

    def __init__(self, model: TransformersModel) -> None:
        self._model = model

    def admit(self, admit: Admit, cache: ImageCache | None) -> None:
        if cache and admit.images:  # it has no prefix cache, so every image is resident
            features = [cache.by_digest[span.digest] for span in admit.images]
            self._model.add_images(admit.slot, admit.images, features)

    def free(self, slot: int) -> None:
        self._model.free(slot)

    def fill(self, rows: Sequence[BatchRow]) -> bool:
        return False

    def extend(self, batch: Batch) -> Batch:
        return batch


def image_inputs(
    model: LoadedModel, max_tokens: int, history: Tensor, broadcast: Callable[[Tensor], None]
) -> ImageInputs | FallbackImageInputs | None:
    """None for a model that takes only text."""
    if model.vision:
        return ImageInputs(model.ops, model.vision, max_tokens, history, broadcast)
    if isinstance(model, TransformersModel) and model.image_token_bytes:
        return FallbackImageInputs(model)
    return None
