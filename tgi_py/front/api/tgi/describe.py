"""The native responses that need no generation: `/info` and `/tokenize`."""

from msgspec import Struct

from tgi_py import __version__
from tgi_py.front.api.tgi.types import SimpleToken
from tgi_py.front.engine.engine import Engine
from tgi_py.front.text.tokenizer import TokenSpan
from tgi_py.specs.pooling import TaskKind
from tgi_py.system.offload import offload_if_large


class Info(Struct, kw_only=True):
    """The served model and the server's limits, under both TGI's and LoRAX's field names."""

    model_id: str
    model_sha: str | None
    model_pipeline_tag: str | None
    model_dtype: str
    model_device_type: str
    num_shard: int
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_client_batch_size: int
    max_input_tokens: int
    max_input_length: int
    max_total_tokens: int
    max_batch_total_tokens: int
    max_batch_prefill_tokens: int
    tasks: list[TaskKind]  # the main one first; a few embedders and rerankers also generate
    supports_images: bool
    max_images: int  # in a request
    version: str = __version__
    router: str = "tgi-py"
    # These have no meaning here, but clients of TGI and LoRAX require them.
    sha: str | None = None
    docker_label: str | None = None
    validation_workers: int = 1
    waiting_served_ratio: float = 0.0
    max_waiting_tokens: int = 0


def info(engine: Engine) -> Info:
    model, settings = engine.info, engine.settings
    sees = engine.text.images.processor is not None
    also_generates = [TaskKind.GENERATE] if model.task.generates else []
    return Info(
        model_id=model.model_id,
        model_sha=model.model_sha,
        model_pipeline_tag=model.pipeline_tag,
        model_dtype=model.dtype,
        model_device_type=model.device,
        num_shard=model.shards,
        max_concurrent_requests=settings.max_concurrent_requests,
        max_best_of=settings.max_best_of,
        max_stop_sequences=settings.max_stop_sequences,
        max_top_n_tokens=settings.max_top_n_tokens,
        max_client_batch_size=settings.max_client_batch_size,
        max_input_tokens=model.max_input_tokens,
        max_input_length=model.max_input_tokens,
        max_total_tokens=model.max_total_tokens,
        max_batch_total_tokens=model.max_batch_total_tokens,
        max_batch_prefill_tokens=model.max_batch_prefill_tokens,
        tasks=list(dict.fromkeys([model.task.kind, *also_generates])),
        supports_images=sees,
        max_images=settings.max_images if sees else 0,
    )


async def tokenize(engine: Engine, text: str, add_special_tokens: bool = True) -> list[SimpleToken]:
    in_bytes = engine.settings.behaviour.offsets_in_bytes
    if prompt := await engine.text.images.find_inline(text, "inputs", add_special_tokens):
        spans = await engine.text.tokenize_chat(await engine.text.images.load(prompt), in_bytes)
    else:
        spans = await engine.text.tokenize(text, add_special_tokens, in_bytes)
    return await simple_tokens(spans)


async def simple_tokens(spans: list[TokenSpan]) -> list[SimpleToken]:
    return await offload_if_large(
        lambda: [SimpleToken(span.id, span.text, span.start, span.stop) for span in spans],
        size=len(spans),
    )
