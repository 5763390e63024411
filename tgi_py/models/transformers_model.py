"""Serves a transformers module, for architectures that the decoder does not cover."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops
from tgi_py.specs.caches import CacheCosts, PoolSizes

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")
_DEFAULT_MAX_LENGTH = 2048  # where the config states no limit


@dataclass(slots=True)
class _SequenceState:
    """What transformers has cached for the sequence in one batch slot."""

    prompt_length: int
    num_cached: int = 0  # the tokens that `cache` covers
    cache: Any = None
    encoder_output: Any = None

    def drop_cache(self) -> None:
        self.num_cached, self.cache, self.encoder_output = 0, None, None


class TransformersModel:
    """A `LoadedModel` that runs a batch's rows one after another, each with its own cache."""

    paged = False
    rope_fixed_until: int | None = None

    def __init__(self, module: Any, ops: Ops, summary: str, max_total_tokens: int | None) -> None:
        self.ops, self.summary = ops, summary
        self._module = module
        arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
        self._sequences: dict[int, _SequenceState] = {}  # by slot, least recently used first
        self._max_cached_tokens = 0  # over all sequences
        self._logits: list[Tensor] = []  # of the last step's tokens

        config = module.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None) or 0
        self.max_length = limit if limit > 0 else max_total_tokens or _DEFAULT_MAX_LENGTH
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self.cache_costs = CacheCosts(_kv_values_per_token(config) * module.dtype.itemsize)
        self.vocab_size = self._warm_up()

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        """transformers allocates as it goes."""

    def allocate_cache(self, pools: PoolSizes) -> None:
        self._max_cached_tokens = pools.blocks * self.ops.block_size

    def copy_state(self, source: int, target: int) -> None:
        """It has no state pool."""

    def admit(self, slot: int, prompt_length: int) -> None:
        self._sequences[slot] = _SequenceState(prompt_length)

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
            out[row] = self._logits[pick]

    def _evict(self) -> None:
        """Drops the least recently used caches until the rest fit in the KV budget.

        The model is not told when a sequence ends, so this is how a finished one's cache is freed.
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
        sequence = _SequenceState(prompt_length=2)
        ids = torch.ones(3, dtype=torch.int32, device=self.ops.device)
        self._advance(sequence, ids[:2], 2)
        return len(self._advance(sequence, ids, 1)[0])

    @torch.no_grad()
    def _advance(self, sequence: _SequenceState, ids: Tensor, count: int) -> list[Tensor]:
        """The logits of the last `count` of `ids`. What is not cached is computed again."""
        # A recurrent state can take a whole prompt or one more token, but no chunked prefill.
        recurrent = getattr(self._module, "_is_stateful", False)
        if (
            sequence.cache is None
            or sequence.num_cached + count != len(ids)
            or (recurrent and count > 1)
        ):
            sequence.drop_cache()
        ids = ids.long()[None]
        if self._module.config.is_encoder_decoder:
            logits = (
                self._run_encoder_decoder(sequence, ids)
                if ids.shape[1] >= sequence.prompt_length
                else []
            )
            # The encoder's tokens have no logits.
            unknown = torch.tensor(math.nan, device=ids.device)
            logits = [unknown] * (count - len(logits)) + logits
        else:
            masked = self._cache_argument == "past_key_values"
            mask = {"attention_mask": torch.ones_like(ids)} if masked else {}
            logits = self._run(sequence, input_ids=ids[:, sequence.num_cached :], **mask)
        sequence.num_cached = ids.shape[1]
        return logits[-count:]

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

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    head_size = size("head_dim", size("hidden_size", 1024) // heads)
    return 2 * size("num_hidden_layers", 32) * size("num_key_value_heads", heads) * head_size
