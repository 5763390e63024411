"""`Ops`: the interface between the model code and the back ends' kernels.

Activations are 2-D tensors of `Ops.dtype`, whose rows are contiguous but may be strided.
Logits, rotary angles and routing weights are fp32; indices are int32. An op writes into the
buffers that it is given and never reads a value on the host, so a step can be captured.
On the CPU back end, no token's result depends on what else is in the step.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from tgi_py.kernels.batch import Batch, SamplingBatch
from tgi_py.kernels.encoder import EncoderOps
from tgi_py.kernels.latent import LatentOps
from tgi_py.kernels.operands import AttentionParams, LoraPart, NormParams, RouterParams, Weight
from tgi_py.kernels.packed import MatrixCodec, RowQuantizer
from tgi_py.kernels.recurrent import RecurrentOps
from tgi_py.kernels.runtime import Runtime
from tgi_py.specs.activation import Activation

# torch 2.13 renamed it, and warns of the old name.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


class Matrix(Protocol):
    """A linear layer's weights and bias, in a back end's own layout."""

    @property
    def outputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


class KvCache(Protocol):
    """One layer's paged KV cache, in a back end's own layout."""

    @property
    def tensors(self) -> Sequence[Tensor]:
        """All of its storage, each with the block as its first dimension."""


class LoraBank(Protocol):
    """The resident adapters of one linear layer. Captured steps see later changes to it.

    It is changed from another thread, while steps run, but only in adapter slots that no row uses.
    """

    def put(self, adapter_slot: int, parts: Sequence[LoraPart]) -> int:
        """Loads an adapter, and returns its bytes. Parts are at most three, and do not overlap."""

    def clear(self, adapter_slot: int) -> None: ...


class Ops(EncoderOps, LatentOps, RecurrentOps):
    """A back end: its storage layouts and kernels. `kernels.reference` states the arithmetic."""

    name: str
    runtime: Runtime
    device: torch.device
    dtype: torch.dtype  # of activations
    kv_dtype: torch.dtype  # integer and 8-bit caches keep a scale for each token and head
    block_size: int
    quantizer: RowQuantizer | None = None  # without one, torch quantises on `device`
    matrix_codec: MatrixCodec | None = None  # with one, packed weights are cached on disk

    # Storage

    @abstractmethod
    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """Copies host tensors to the device. It keeps no view of them."""

    def pack_encoder(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        """As `pack`, for a matrix that only `linear` uses, and always on many rows.

        A back end may round the weights and the inputs about as fp16 would, to multiply faster.
        """
        return self.pack(weight, bias)

    @abstractmethod
    def pack_experts(
        self, weights: Iterable[Weight], count: int, bias: Tensor | None = None
    ) -> Matrix:
        """Packs `count` weights of one shape and format, one at a time, for `expert_linear`.

        `bias` is [count, outputs].
        """

    @abstractmethod
    def new_cache(self, blocks: int, kv_heads: int, head_size: int) -> KvCache:
        """Uninitialised: host memory is touched only as it is used."""

    @abstractmethod
    def new_lora_bank(
        self, adapter_slots: int, inputs: int, outputs: int, max_rank: int
    ) -> LoraBank: ...

    # Tensor parallelism

    def all_reduce(self, x: Tensor) -> None:
        """Sums a contiguous buffer over the shards, in place."""
        dist.all_reduce(x)

    def all_gather_columns(
        self, x: Tensor, widths: Sequence[int], gathered: Tensor, out: Tensor | None
    ) -> None:
        """Lays the first `widths[rank]` columns of each shard's x side by side in `out`, if given.

        x is contiguous, and of one shape on all shards. `gathered` is scratch for all of them.
        """
        _all_gather(gathered, x)
        if out is not None:
            parts = zip(gathered.split(len(x)), widths, strict=True)
            torch.cat([part[:, :width] for part, width in parts], dim=1, out=out)

    # The model

    @abstractmethod
    def read_tokens(self, batch: Batch, out: Tensor) -> None:
        """out[t] = history[slot, position], or 0 for padding."""

    @abstractmethod
    def lookup(
        self, table: Any, ids: Tensor, out: Tensor, scale: float = 1.0, first: int = 0
    ) -> None:
        """out[t] = scale * row ids[t] - first of a packed matrix without `columns`, less its bias.

        An id that has no row there, such as one of another shard's, gives zeros.
        """

    @abstractmethod
    def gather(self, x: Tensor, index: Tensor, out: Tensor) -> None:
        """out[i] = x[index[i]]"""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Any, out: Tensor) -> None:
        """out = x @ weight.T + bias. `out` may be fp32, whatever `dtype` is."""

    @abstractmethod
    def lora(self, x: Tensor, bank: Any, batch: Batch, out: Tensor) -> None:
        """Applies each token's adapter to `out`, which holds the base layer's result."""

    @abstractmethod
    def add(self, x: Tensor, out: Tensor, scale: float = 1.0) -> None:
        """out += scale * x"""

    @abstractmethod
    def norm(self, x: Tensor, norm: NormParams, out: Tensor) -> None:
        """`out` may be `x`."""

    @abstractmethod
    def add_norm(
        self, x: Tensor, residual: Tensor, norm: NormParams, out: Tensor, scale: float = 1.0
    ) -> None:
        """residual += scale * x, then out = norm(residual). `out` may be either of them."""

    @abstractmethod
    def norm_heads(self, x: Tensor, norm: NormParams) -> None:
        """Normalises each head of x [tokens, heads * head size] in place."""

    @abstractmethod
    def sum_squares(self, x: Tensor, scale: float, out: Tensor) -> None:
        """out [tokens, 1], in fp32, = scale * the sum of each row's squares."""

    @abstractmethod
    def norm_slice(self, mean_squares: Tensor, norm: NormParams, x: Tensor) -> None:
        """An RMS norm in place, of a slice of wider rows. `mean_squares` are theirs, in fp32."""

    @abstractmethod
    def rescale(self, factor: Tensor, x: Tensor) -> None:
        """x *= factor, which is fp32 [1]."""

    @abstractmethod
    def activate(
        self, x: Tensor, activation: Activation, out: Tensor, limit: float | None = None
    ) -> None:
        """out = f(x); or f(gate) * up, where x is gate|up and so twice as wide as `out`.

        With a `limit`, it is f(min(gate, limit)) * (clamp(up, -limit, limit) + 1).
        """

    @abstractmethod
    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> None:
        """x *= sigmoid(gate), where both have one shape."""

    @abstractmethod
    def angles(
        self, frequencies: Tensor, batch: Batch, out: Tensor, axes: Tensor | None = None
    ) -> None:
        """out [tokens, 2n] = amplitude * cos|sin(position * frequency), the product in fp32.

        `frequencies` is fp32 [all slots, n + 1]: each slot's n frequencies, then its amplitude.
        For M-RoPE, `axes` [n] has the column of `batch.rope_offsets` to add for each frequency.
        """

    @abstractmethod
    def rope_store(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        angles: Tensor | None,
        cache: Any,
        batch: Batch,
    ) -> None:
        """Rotates the first 2n dimensions of each Q and K head, and stores K and V.

        qkv is Q|K|V. Q is changed in place; K's and V's columns are undefined afterwards.
        A layer that reads another's cache passes Q alone, and nothing is stored.
        """

    @abstractmethod
    def attend(
        self, q: Tensor, attention: AttentionParams, cache: Any, batch: Batch, out: Tensor
    ) -> None:
        """Attention over the cache: causal, unless the layer sees ahead and the batch says how far.

        A padding token's output is undefined.
        """

    @abstractmethod
    def route(self, logits: Tensor, router: RouterParams, experts: Tensor, weights: Tensor) -> None:
        """From fp32 logits, each token's experts, the best first, and weights: [tokens, k].

        The experts are valid even for a padding token whose logits are NaN.
        """

    def group_by_expert(self, experts: Tensor, num_experts: int) -> Any:
        """`route`'s choice in the form that `expert_linear` takes, made once for a layer."""
        return experts

    @abstractmethod
    def expert_linear(self, x: Tensor, stack: Any, experts: Any, out: Tensor) -> None:
        """out[t * k + j] = token t's expert j applied to x[t], or to x[t * k + j].

        `experts` is from `group_by_expert`, and a token's all differ. x has a row for each token,
        or one for each row of `out`.
        """

    @abstractmethod
    def moe_combine(self, x: Tensor, weights: Tensor | None, out: Tensor) -> None:
        """out[t] = the sum over j of weights[t, j] * x[t * k + j]

        Without `weights`, they are all 1. If k is 1, `out` may be `x`.
        """

    @abstractmethod
    def add_gated(self, x: Tensor, gate: Tensor, out: Tensor) -> None:
        """out += sigmoid(gate) * x, with an fp32 gate [tokens, 1]."""

    @abstractmethod
    def scale_logits(self, logits: Tensor, scale: float, cap: float | None) -> None:
        """Multiplies by `scale`, then applies the soft cap."""

    # Sampling

    @abstractmethod
    def penalize(self, logits: Tensor, sampling_batch: SamplingBatch) -> None:
        """Applies the repetition, frequency and presence penalties."""

    @abstractmethod
    def apply_token_mask(self, logits: Tensor, allowed: Tensor) -> None:
        """Sets to -inf each logit whose bit is clear in int32 [outputs, ceil(vocabulary / 32)]."""

    @abstractmethod
    def sample(
        self, logits: Tensor, sampling_batch: SamplingBatch, tokens: Tensor, logprobs: Tensor
    ) -> None:
        """Chooses a token a row, and gives its logprob in the distribution it came from.

        Greedy takes the first maximum. Otherwise the logits become (logit - max) / temperature,
        and -inf where top-k, top-p, min-p or typical-p cuts them, each keeping ties and at least
        one; the token is the first whose running probability, in id order, exceeds the draw.
        A row with a NaN, +inf or no finite logit gives token 0 and a NaN logprob.
        """

    @abstractmethod
    def write_tokens(self, tokens: Tensor, sampling_batch: SamplingBatch) -> None:
        """history[slot, length] = token, unless the slot is -1: the next step's input."""
