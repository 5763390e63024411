"""A transformers module as a `Model`. Rows run one after another, each on a cache of its own."""

import inspect
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.ops import Ops

_CACHE_ARGUMENTS = ("past_key_values", "cache_params", "state")
_DEFAULT_LENGTH = 2048  # where the config states no limit


@dataclass(slots=True)
class _Sequence:
    prompt_length: int
    seen: int = 0  # the tokens that `cache` covers
    cache: Any = None
    encoded: Any = None  # the encoder's output

    def forget(self) -> None:
        self.seen, self.cache, self.encoded = 0, None, None


class TransformersModel:
    paged = False
    rope_fixed_until: int | None = None

    def __init__(self, module: Any, ops: Ops, summary: str, max_total_tokens: int | None) -> None:
        self.ops, self.summary = ops, summary
        self._module = module
        arguments = inspect.signature(module.forward).parameters
        self._cache_argument = next((name for name in _CACHE_ARGUMENTS if name in arguments), None)
        self._sequences: dict[int, _Sequence] = {}  # by slot, the longest idle first
        self._budget = 0  # tokens in all caches
        self._logits: list[Tensor] = []  # of the last step's tokens

        config = module.config.get_text_config(decoder=True)
        limit = getattr(config, "max_position_embeddings", None) or 0
        self.max_length = limit if limit > 0 else max_total_tokens or _DEFAULT_LENGTH
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self.block_bytes = ops.block_size * _cached_numbers(config) * module.dtype.itemsize
        self.vocab_size = self._try_out()

    def reserve(self, tokens: int, slots: int, outputs: int) -> None:
        """transformers allocates as it goes."""

    def allocate_cache(self, blocks: int) -> None:
        self._budget = blocks * self.ops.block_size

    def admit(self, slot: int, prompt_length: int) -> None:
        self._sequences[slot] = _Sequence(prompt_length)

    def forward(self, batch: Batch) -> None:
        self._logits.clear()
        counts = batch.row_starts.diff().tolist()
        rows = zip(batch.row_slots.tolist(), batch.row_lengths.tolist(), counts, strict=True)
        for slot, length, count in rows:
            if count:
                sequence = self._sequences[slot] = self._sequences.pop(slot)
                self._logits += self._advance(sequence, batch.history[slot, :length], count)
        self._trim()

    def logits(self, picks: Tensor, batch: Batch, out: Tensor) -> None:
        for row, pick in enumerate(picks.tolist() if self._logits else ()):
            out[row] = self._logits[pick]

    def _trim(self) -> None:
        """Nobody says when a sequence has ended, so the longest idle give way to the budget."""
        excess = sum(sequence.seen for sequence in self._sequences.values()) - self._budget
        for sequence in self._sequences.values():
            if excess > 0:
                excess -= sequence.seen
                sequence.forget()

    def _try_out(self) -> int:
        """Runs a prompt and one more token, so that a broken model fails at start-up."""
        sequence = _Sequence(prompt_length=2)
        ids = torch.ones(3, dtype=torch.int32, device=self.ops.device)
        self._advance(sequence, ids[:2], 2)
        return len(self._advance(sequence, ids, 1)[0])

    @torch.no_grad()
    def _advance(self, sequence: _Sequence, ids: Tensor, count: int) -> list[Tensor]:
        """The logits of the last `count` of `ids`. What is not cached is computed again."""
        # A recurrent state takes a whole prompt or one more token, but not a further chunk.
        recurrent = getattr(self._module, "_is_stateful", False)
        if sequence.cache is None or sequence.seen + count != len(ids) or (recurrent and count > 1):
            sequence.forget()
        ids = ids.long()[None]
        if self._module.config.is_encoder_decoder:
            logits = self._decode(sequence, ids) if ids.shape[1] >= sequence.prompt_length else []
            # The encoder's tokens have no logits.
            unknown = torch.tensor(math.nan, device=ids.device)
            logits = [unknown] * (count - len(logits)) + logits
        else:
            masked = self._cache_argument == "past_key_values"
            mask = {"attention_mask": torch.ones_like(ids)} if masked else {}
            logits = self._run(sequence, input_ids=ids[:, sequence.seen :], **mask)
        sequence.seen = ids.shape[1]
        return logits[-count:]

    def _decode(self, sequence: _Sequence, ids: Tensor) -> list[Tensor]:
        """The decoder's start token stands in for the last token of the prompt."""
        if sequence.encoded is None:
            prompt = ids[:, : sequence.prompt_length]
            sequence.encoded = self._module.get_encoder()(input_ids=prompt)
            ids = ids[:, sequence.prompt_length - 1 :].clone()
            generation = self._module.generation_config
            start = generation.decoder_start_token_id
            ids[0, 0] = generation.bos_token_id if start is None else start
        else:
            ids = ids[:, sequence.seen :]
        return self._run(sequence, encoder_outputs=sequence.encoded, decoder_input_ids=ids)

    def _run(self, sequence: _Sequence, **inputs: Any) -> list[Tensor]:
        if name := self._cache_argument:
            inputs |= {name: sequence.cache, "use_cache": True}
        output = self._module(**inputs, return_dict=True)
        sequence.cache = output.get(name)
        return list(output.logits[0])


def _cached_numbers(config: Any) -> int:
    """About how many numbers a token adds to the cache."""

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    heads = size("num_attention_heads", 1)
    head_size = size("head_dim", size("hidden_size", 1024) // heads)
    return 2 * size("num_hidden_layers", 32) * size("num_key_value_heads", heads) * head_size
