"""What the front tells a shard to load."""

from msgspec import Struct

from tgi_py.settings import Settings


class LoadRequest(Struct, kw_only=True):
    """The model to load, and this shard's place in the group."""

    settings: Settings
    config: bytes  # config.json, as UTF-8 JSON
    checkpoint: bytes  # where the tensors are; only `weights.checkpoint` reads it
    tokenizer: bytes  # tokenizer.json, for grammars
    eos_token_ids: tuple[int, ...]
    merged_adapter: bytes = b""  # folded into the weights at load
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0  # which of this host's devices
    local_size: int = 1  # shards that share this host's cores and memory
    rendezvous: str = ""  # torch.distributed's init method
