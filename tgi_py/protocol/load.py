"""What the front tells a shard to load."""

from msgspec import Struct

from tgi_py.settings import Settings
from tgi_py.specs.medusa import MedusaSpec
from tgi_py.specs.spec import DecoderSpec


class LoadRequest(Struct, kw_only=True):
    """The model as the front resolved it, and this shard's place in the tensor-parallel group."""

    settings: Settings
    model_type: str
    spec: DecoderSpec | None  # with the checkpoint's tensor names; None if transformers runs it
    stored_dtype: str  # of most of the checkpoint's floats
    checkpoint: bytes  # where the tensors are; only `weights.checkpoint` reads it
    tokenizer: bytes  # tokenizer.json, for grammars
    eos_token_ids: tuple[int, ...]
    merged_adapter: bytes = b""  # a LoRA adapter to merge into the weights as they load
    draft_spec: DecoderSpec | None = None  # of --draft-model, which only rank 0 loads
    medusa: MedusaSpec | None = None  # in its place, if that flag names Medusa heads
    draft_checkpoint: bytes = b""
    may_load_adapters: bool = True  # if not, they get no memory and no CUDA graphs
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # which of this host's devices
    local_size: int = 1  # shards that share this host's cores and memory
    rendezvous: str = ""  # torch.distributed's init method
