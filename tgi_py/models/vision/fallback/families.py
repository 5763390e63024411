"""How each family's module encodes an image, and takes the result in its forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_py.protocol.media import ImagePixels, ImageSpan

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class PromptFeatures(NamedTuple):
    """A sequence's images, as its forward passes need them."""

    prompt_length: int
    spans: Sequence[ImageSpan] = ()
    features: Sequence[Tensor] = ()


class FallbackVision(ABC):
    """A transformers module's image side. `processor` is its image processor's config."""

    default_statistics: tuple[Sequence[float], Sequence[float]] = (0.5,) * 3, (0.5,) * 3

    def __init__(self, module: Any, processor: Mapping[str, Any]) -> None:
        self.module, self.config = module, module.config
        self._mean = torch.tensor(processor.get("image_mean") or self.default_statistics[0])
        self._std = torch.tensor(processor.get("image_std") or self.default_statistics[1])

    @property
    @abstractmethod
    def token_values(self) -> int:
        """The size of one image token's features."""

    @abstractmethod
    def encode(self, pixels: ImagePixels) -> Tensor:
        """[image tokens, ...]"""

    @abstractmethod
    def inputs(self, ids: Tensor, start: int, images: PromptFeatures) -> dict[str, Any]:
        """The module's arguments for the tokens from `start` of `ids` [1, length]."""

    def _normalized(self, pixels: ImagePixels) -> Tensor:
        """[tiles, 3, height, width], on the module's device."""
        data = torch.frombuffer(bytearray(pixels.data), dtype=torch.uint8).view(*pixels.shape, 3)
        tiles = ((data / 255 - self._mean) / self._std).permute(0, 3, 1, 2).contiguous()
        return tiles.to(self.module.device, self.module.dtype)


class _Embedded(FallbackVision):
    """Features replace the embeddings of image tokens."""

    @property
    def token_values(self) -> int:
        return int(self.config.text_config.hidden_size)

    def inputs(self, ids: Tensor, start: int, images: PromptFeatures) -> dict[str, Any]:
        embeddings = self.module.get_input_embeddings()(ids[:, start:])
        for span, features in zip(images.spans, images.features, strict=True):
            if span.end > start and span.start < ids.shape[1]:
                is_image = ids[0, span.start : span.end] == ids[0, span.start]
                indices = is_image.nonzero()[:, 0] + span.start - start
                embeddings[0, indices[indices >= 0]] = features[: len(indices)][indices >= 0]
        return {"inputs_embeds": embeddings}


class Idefics2(_Embedded):
    """Tiles of several sizes are padded to one, and masked."""

    def encode(self, pixels: ImagePixels) -> Tensor:
        tiles, model = self._normalized(pixels), self.module.model
        sizes = pixels.layout or pixels.shape[1:] * len(tiles)
        mask = torch.zeros(pixels.shape, dtype=torch.bool, device=tiles.device)
        for tile, height, width in zip(mask, sizes[::2], sizes[1::2], strict=True):
            tile[:height, :width] = True
        output = model.get_image_features((tiles * mask[:, None])[None], mask[None])
        return torch.cat(list(output.pooler_output))


class Llama4(_Embedded):
    def encode(self, pixels: ImagePixels) -> Tensor:
        hidden = self.module.vision_model(self._normalized(pixels)).last_hidden_state
        features: Tensor = self.module.multi_modal_projector(hidden)
        return features.flatten(0, -2)


class Mllama(FallbackVision):
    """By cross-attention, a token reads the last image before it, or the last run of images."""

    @property
    def token_values(self) -> int:
        patches = (
            self.config.vision_config.max_num_tiles * self.module.model.vision_model.num_patches
        )
        return int(patches * self.config.text_config.hidden_size)

    def encode(self, pixels: ImagePixels) -> Tensor:
        model, vision, real = self.module.model, self.config.vision_config, self._normalized(pixels)
        tiles = real.new_zeros(vision.max_num_tiles, *real.shape[1:])
        tiles[: len(real)] = real
        ratio_id = 1 + [*map(tuple, vision.supported_aspect_ratios)].index(pixels.layout)
        is_real = torch.arange(len(tiles), device=tiles.device) < len(real)
        hidden = model.vision_model(
            pixel_values=tiles[None, None],
            aspect_ratio_ids=torch.tensor([[ratio_id]], device=tiles.device),
            aspect_ratio_mask=is_real.long()[None, None],
        ).last_hidden_state
        features: Tensor = model.multi_modal_projector(hidden)
        return features[0]  # [1, all tiles, patches, hidden]

    def inputs(self, ids: Tensor, start: int, images: PromptFeatures) -> dict[str, Any]:
        inputs = {"input_ids": ids[:, start:]}
        if not images.spans:
            return inputs
        shape = ids.shape[1], len(images.spans), self.config.vision_config.max_num_tiles
        mask, end = ids.new_zeros(shape), ids.shape[1]
        for index, span in reversed(list(enumerate(images.spans))):
            mask[span.start : end, index, : span.grid[0] * span.grid[1]] = 1
            if not (index and images.spans[index - 1].end == span.start):
                end = span.start
        inputs["cross_attention_mask"] = mask[None]
        if start == 0:  # after that, their keys and values are in the cache
            inputs["cross_attention_states"] = torch.cat(list(images.features)).flatten(0, 1)
        return inputs


class Idefics(FallbackVision):
    """By cross-attention, a token reads the last image before it, until an end token."""

    default_statistics = _CLIP_MEAN, _CLIP_STD

    @property
    def token_values(self) -> int:
        vision = self.config.vision_config
        rows = (vision.image_size // vision.patch_size) ** 2 + 1
        if self.config.use_resampler:
            rows = self.config.perceiver_config.resampler_n_latents
        return int(rows * vision.embed_dim)

    def encode(self, pixels: ImagePixels) -> Tensor:
        model = self.module.model
        hidden: Tensor = model.vision_model(pixel_values=self._normalized(pixels)).last_hidden_state
        return model.perceiver_resampler(hidden) if self.config.use_resampler else hidden

    def inputs(self, ids: Tensor, start: int, images: PromptFeatures) -> dict[str, Any]:
        length, last_of_prompt = ids.shape[1], images.prompt_length - 1
        mask = ids.new_zeros(length, max(len(images.spans), 1))
        bounds = [*(span.start for span in images.spans), length]
        for index, (first, end) in enumerate(pairwise(bounds)):
            # The answer reads what the prompt's last token does.
            ends = (ids[0, first : min(end, last_of_prompt)] == self.config.eos_token_id).nonzero()
            mask[first : first + int(ends[0]) + 1 if len(ends) else end, index] = 1
        # It needs an image even for text alone. No token reads that one.
        width = self.config.vision_config.embed_dim
        blank = torch.zeros(1, 1, width, dtype=self.module.dtype, device=ids.device)
        name = "perceiver_embeddings" if self.config.use_resampler else "image_encoder_embeddings"
        return {
            "input_ids": ids[:, start:],
            "image_attention_mask": mask[None, start:],
            name: torch.cat(list(images.features) or [blank]),
        }


# By `model_type`
FAMILIES: dict[str, type[FallbackVision]] = {
    "idefics": Idefics,
    "idefics2": Idefics2,
    "llama4": Llama4,
    "mllama": Mllama,
}
