"""Serves a transformers module, for architectures that the decoder does not cover."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.models.vision.fallback.families import FallbackVision, PromptFeatures
from tgi_py.models.vision.fallback.slices import in_slices
from tgi_py.models.vision.job import EncodeJob
from tgi_py.protocol.media import ImagePixels, ImageSpan
from tgi_py.protocol.step import Admit
from tgi_py.specs.caches import CacheCosts, PoolSizes
from tgi_py.specs.pooling import Task
from tgi_py.specs.vision.spec import VisionSpec

# What `forward` calls its cache: first in recent transformers, then in older code.
_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params", "state")
_PLAIN_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_DEFAULT_MAX_LENGTH = 2048  # where the config states no limit


@dataclass(slots=True)
class _SequenceState:
    """What transformers has cached for the sequence in one batch slot."""

    prompt_length: int
    prefill_length: int  # the prompt, and what was generated before a preemption
    scored: bool = False  # its prompt's logprobs are wanted, and so every position's logits
    num_cached: int = 0  # the tokens that `cache` covers
    cache: Any = None
    encoder_output: Any = None
    images: PromptFeatures | None = None

    def drop_cache(self) -> None:
        self.num_cached, self.cache, self.encoder_output = 0, None, None


class TransformersModel:
    """A `LoadedModel` that runs a batch's rows one after another, each with its own cache."""

    paged = False
    has_head = True
    task = Task()
    takes_whole_prompts = False
    rope_fixed_until: int | None = None
    vision: VisionSpec | None = None
    image_scratch_bytes = 0  # unknown; the reference back end leaves half of a GPU's memory free

    def __init__(
        self,
        module: Any,
        ops: Ops,
        summary: str,
        max_total_tokens: int | None,
        image_side: FallbackVision | None = None,
    ) -> None:
        self.ops, self.summary = ops, summary
        self._module, self._image_side = module, image_side
        self.image_token_bytes = (
            image_side.token_values * module.dtype.itemsize if image_side else 0
        )
        arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
        self._arguments = set(arguments)
        self._unknown = torch.tensor(math.nan, device=ops.device)  # for logits that are not made
        self._sequences: dict[int, _SequenceState] = {}  # by slot, least recently used first
        self._max_cached_tokens = 0  # over all sequences
        self._logits: list[Tensor] = []  # of the last step's tokens

        config = module.config.get_text_config(decoder=True)
        # A recurrent state can take a whole prompt or one more token, but not always a chunk.
        kinds = set(getattr(config, "layer_types", None) or ()) - _PLAIN_LAYER_TYPES
        self._is_recurrent = getattr(module, "_is_stateful", False) or bool(kinds)
        limit = getattr(config, "max_position_embeddings", None) or 0
        self.max_length = limit if limit > 0 else max_total_tokens or _DEFAULT_MAX_LENGTH
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self.cache_costs = CacheCosts(_kv_values_per_token(config) * module.dtype.itemsize)
        self._num_logits = self.vocab_size = self._warm_up()
        if image_side:  # Mllama's image token has an embedding, but no logit
            image_token_id = getattr(module.config, "image_token_id", 0)
            self.vocab_size = max(self.vocab_size, image_token_id + 1)

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        """transformers allocates as it goes."""

    def allocate_cache(self, pools: PoolSizes) -> None:
        self._max_cached_tokens = pools.blocks * self.ops.block_size

    def copy_state(self, source: int, target: int) -> None:
        """It has no state pool."""

    def admit(self, admit: Admit) -> None:
        scored = admit.logprob_options.prompt_logprobs
        self._sequences[admit.slot] = _SequenceState(admit.prompt_length, len(admit.tokens), scored)

    def encode_image(self, pixels: ImagePixels, slice_tokens: int) -> EncodeJob:
        """A slice is one linear layer, with what follows it."""
        assert self._image_side
        return EncodeJob(in_slices(self._module, partial(self._image_side.encode, pixels)))

    def add_images(self, slot: int, spans: Sequence[ImageSpan], features: Sequence[Tensor]) -> None:
        """They are kept until `free`: cross-attention, or a cache that was dropped, reads them."""
        sequence = self._sequences[slot]
        sequence.images = PromptFeatures(sequence.prompt_length, spans, features)

    def free(self, slot: int) -> None:
        self._sequences.pop(slot, None)

    def forward(self, batch: Batch) -> None:
        self._logits.clear()
        counts = batch.row_starts.diff().tolist()
        rows = zip(batch.row_slots.tolist(), batch.row_lengths.tolist(), counts, strict=True)
        for slot, length, count in rows:
            if count:
                sequence = self._sequences[slot] = self._sequences.pop(slot)
                self._logits += self._advance(sequence, batch.history[slot, :length], count)
        self._evict()

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        for row, pick in enumerate(picks.tolist() if self._logits else ()):
            out[row, : self._num_logits] = self._logits[pick]
        out[:, self._num_logits :] = -math.inf

    def _evict(self) -> None:
        """Drops the least recently used caches until the rest fit in the KV budget.

        Unless it takes images, the model is not told when a sequence ends, and only this frees it.
        """
        excess = (
            sum(sequence.num_cached for sequence in self._sequences.values())
            - self._max_cached_tokens
        )
        for sequence in self._sequences.values():
            if excess > 0:
                excess -= sequence.num_cached
                sequence.drop_cache()

    def _warm_up(self) -> int:
        """Runs a prefill and a decode step, so that a broken model fails at start-up.

        Returns the width of the logits.
        """
        sequence = _SequenceState(prompt_length=2, prefill_length=2)
        ids = torch.ones(3, dtype=torch.int32, device=self.ops.device)
        self._advance(sequence, ids[:2], 2)
        return len(self._advance(sequence, ids, 1)[0])

    @torch.no_grad()
    def _advance(self, sequence: _SequenceState, ids: Tensor, count: int) -> list[Tensor]:
        """The logits of the last `count` of `ids`, or NaN for those that nobody will read."""
        scored = sequence.scored and len(ids) - count < sequence.prompt_length - 1
        if self._module.config.is_encoder_decoder:
            logits = self._advance_encoder_decoder(sequence, ids.long()[None], count)
        else:
            logits = self._advance_causal(sequence, ids.long()[None], count, scored)
        return [self._unknown] * (count - len(logits)) + logits[-count:]

    def _advance_causal(
        self, sequence: _SequenceState, ids: Tensor, count: int, scored: bool
    ) -> list[Tensor]:
        """Runs what is not cached. A model that takes no chunks waits for its prefill's last."""
        length = ids.shape[1]
        takes_chunks = self._cache_argument is not None and not self._is_recurrent
        if not (takes_chunks or scored or length >= sequence.prefill_length):
            return []
        if sequence.cache is None or (length - sequence.num_cached > count and not takes_chunks):
            sequence.drop_cache()
        # A recurrent prompt that is scored cannot wait, so its later chunks go token by token.
        singly = sequence.num_cached and not takes_chunks
        logits = []
        for end in range(sequence.num_cached + 1, length + 1) if singly else [length]:
            optional = {  # as `generate` passes them
                "position_ids": torch.arange(sequence.num_cached, end, device=ids.device)[None],
                "logits_to_keep": count if scored else 1,
            }
            inputs = {name: value for name, value in optional.items() if name in self._arguments}
            if self._cache_argument == "past_key_values":
                inputs["attention_mask"] = torch.ones_like(ids[:, :end])
            if self._image_side:
                images = sequence.images or PromptFeatures(sequence.prompt_length)
                inputs |= self._image_side.inputs(ids[:, :end], sequence.num_cached, images)
            else:
                inputs["input_ids"] = ids[:, sequence.num_cached : end]
            logits += self._run(sequence, **inputs)
            sequence.num_cached = end
        return logits

    def _advance_encoder_decoder(
        self, sequence: _SequenceState, ids: Tensor, count: int
    ) -> list[Tensor]:
        """The encoder's tokens have no logits, and it waits for the whole prompt."""
        if sequence.cache is None or sequence.num_cached + count != ids.shape[1]:
            sequence.drop_cache()
        is_whole = ids.shape[1] >= sequence.prompt_length
        logits = self._run_encoder_decoder(sequence, ids) if is_whole else []
        sequence.num_cached = ids.shape[1]
        return logits

    def _run_encoder_decoder(self, sequence: _SequenceState, ids: Tensor) -> list[Tensor]:
        """Encodes the prompt once, and decodes. The start token replaces the prompt's last."""
        if sequence.encoder_output is None:
            prompt = ids[:, : sequence.prompt_length]
            sequence.encoder_output = self._module.get_encoder()(input_ids=prompt)
            ids = ids[:, sequence.prompt_length - 1 :].clone()
            generation = self._module.generation_config
            start = generation.decoder_start_token_id
            ids[0, 0] = generation.bos_token_id if start is None else start
        else:
            ids = ids[:, sequence.num_cached :]
        return self._run(sequence, encoder_outputs=sequence.encoder_output, decoder_input_ids=ids)

    def _run(self, sequence: _SequenceState, **inputs: Any) -> list[Tensor]:
        if name := self._cache_argument:
            inputs |= {name: sequence.cache, "use_cache": True}
        output = self._module(**inputs, return_dict=True)
        sequence.cache = output.get(name)
        return list(output.logits[0])


def _kv_values_per_token(config: Any) -> int:
    """An estimate of how many values one token adds to the cache."""
    if getattr(config, "is_heterogeneous", False):  # then only a layer's own config has its sizes
        return sum(map(_layer_kv_values, config.per_layer_config))
    return _size(config, "num_hidden_layers", 32) * _layer_kv_values(config)


def _layer_kv_values(config: Any) -> int:
    heads = _size(config, "num_attention_heads", 1)
    head_size = _size(config, "head_dim", _size(config, "hidden_size", 1024) // heads)
    return 2 * _size(config, "num_key_value_heads", heads) * head_size


def _size(config: Any, name: str, default: int) -> int:
    value = getattr(config, name, None)
    return value if isinstance(value, int) and value > 0 else default
