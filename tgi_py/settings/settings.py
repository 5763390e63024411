"""The server's settings. The CLI or the library builds them, and all other code only reads them."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from tgi_py.errors import Fault, Faults
from tgi_py.settings.conflicts import find_conflicts
from tgi_py.settings.flags import FLAGS
from tgi_py.settings.modes import MODES, Mode

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(Struct, frozen=True, kw_only=True):
    """The value of each flag, in the field of the same name. None means "decide at startup".

    The constructor validates the values as the command line does, and raises `Fault`.
    """

    mode: Literal["tgi", "lorax", "openai"] = "tgi"  # see `behaviour`

    # Where the model is
    model_id: str = DEFAULT_MODEL
    revision: str | None = None
    source: Literal["hub", "s3", "local"] = "hub"
    huggingface_hub_cache: str | None = None
    weights_cache_override: str | None = None
    tokenizer_config_path: str | None = None
    chat_template: str | None = None  # a path, or Jinja
    generation_config: Literal["auto", "none"] = "none"
    served_model_name: tuple[str, ...] = ()
    strict_model_name: bool = False
    s3_mirror: str | None = None
    no_cache: bool = False
    packed_cache_size: int = 20 << 30
    trust_remote_code: bool = False
    model_impl: str = "auto"

    # How it runs
    device: Literal["auto", "cuda", "cpu"] = "auto"
    kernels: Literal["auto", "reference", "triton"] = "auto"
    dtype: Literal["float16", "bfloat16", "float32"] | None = None
    quantize: str | None = None
    kv_cache_dtype: str | None = None
    rope_scaling: Literal["linear", "dynamic"] | None = None
    rope_factor: float | None = None
    threads: int | None = None
    cuda_graphs: tuple[int, ...] | None = None  # () is off
    cuda_memory_fraction: float = 1.0
    speculate: int | None = None
    draft_model: str | None = None
    draft_revision: str | None = None
    draft_quantize: Literal["none", "int8", "int4"] | None = None
    mtp: bool = True
    prefix_caching: bool = True
    watermark_gamma: float = 0.5
    watermark_delta: float = 2.0

    # Shards
    num_shard: int | None = None
    master_addr: str = "localhost"
    master_port: int = 29500
    world_size: int | None = None  # shards on all hosts; `num_shard` counts this host's
    rank: int = 0  # orders the hosts
    shard_secret: str | None = None
    shard_timeout: float = 30.0

    # Limits
    max_concurrent_requests: int = 128
    max_best_of: int = 2
    max_stop_sequences: int = 4
    max_top_n_tokens: int = 5
    max_client_batch_size: int = 4
    max_total_tokens: int | None = None
    max_input_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_batch_size: int | None = None
    state_cache_size: int | None = None
    payload_limit: int = 2_000_000
    disable_grammar_support: bool = False

    # Images
    max_images: int = 32
    max_image_bytes: int = 20_000_000
    max_image_pixels: int = 1 << 26  # admits a phone's 64 megapixels
    allow_images_from: tuple[str, ...] = ("public",)
    image_fetch_timeout: float = 10.0
    inline_images: bool | None = None
    image_processor_kwargs: str | None = None  # a JSON object
    image_pixel_cache_size: int = 512_000_000
    image_cache_size: int | None = None
    image_payload_limit: int = 32_000_000  # a file of `max_image_bytes`, in base64, fits

    # Embeddings
    embedding_dim: int | None = None
    auto_truncate: bool = False
    openai_token_ids: bool = False

    # Adapters
    adapter_id: str | None = None
    adapter_source: Literal["hub", "s3", "local"] = "hub"
    default_adapter_source: Literal["hub", "s3", "local"] | None = None
    lora_adapters: tuple[str, ...] = ()  # each `id[=path][@revision]`
    preloaded_adapter_ids: tuple[str, ...] = ()
    preloaded_adapter_source: Literal["hub", "s3", "local"] | None = None
    merge_adapter_weights: bool = False
    max_active_adapters: int = 1024
    adapter_memory_fraction: float = 0.1
    allow_adapters_from: tuple[str, ...] = ()  # `hub`, `hub:org`, `s3://bucket/prefix`, a folder
    max_adapter_rank: int = 256
    max_adapter_bytes: int = 2 << 30

    # Serving
    hostname: str = "0.0.0.0"
    port: int = 3000
    grpc_port: int | None = None
    api_key: str | None = None
    admin_key: str | None = None
    response_store_size: int = 256_000_000
    cors_allow_origin: tuple[str, ...] = ()
    cors_allow_header: tuple[str, ...] = ()
    cors_allow_method: tuple[str, ...] = ()
    cors_expose_header: tuple[str, ...] = ()
    cors_allow_credentials: bool = False
    graceful_termination_timeout: float = 90.0

    # Telemetry
    json_output: bool = False
    log_level: str = "info"
    otlp_endpoint: str | None = None
    otlp_service_name: str = "text-generation-inference.router"

    def __post_init__(self) -> None:
        values = {field: value for field, value in asdict(self).items() if value is not None}
        faults = []
        for flag in (flag for flag in FLAGS if flag.field in values):
            try:
                flag.kind.convert(f"--{flag.name}", values[flag.field])
            except Fault as fault:
                faults.append(fault)
        if faults := faults or find_conflicts(values):
            raise Faults(faults)

    @property
    def behaviour(self) -> Mode:
        """The behaviour that `--mode` selects."""
        return MODES[self.mode]

    def __repr__(self) -> str:
        return f"Settings(model_id={self.model_id!r}, ...)"  # keeps secrets out of logs
