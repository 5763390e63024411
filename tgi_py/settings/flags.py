"""The table of supported flags, from which --help and docs/configuration.md are generated."""

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tgi_py.settings.modes import MODES
from tgi_py.settings.values import (
    ADDRESS,
    BATCH_SIZES,
    BOOLEAN,
    BUCKET,
    BYTES,
    COUNT,
    FOLDER,
    FRACTION,
    IMAGE_COUNT,
    JSON_LIST,
    JSON_OBJECT,
    LOG_LEVEL,
    NETWORK_PLACES,
    PORT,
    SWITCH,
    ValueType,
    choice,
    integer,
    list_of,
    number,
    or_auto,
    switch_to,
    text,
    with_suffixes,
)


class Deployment(NamedTuple):
    """Facts about a started engine that decide whether certain flags have any effect."""

    gpu: bool
    records_graphs: bool
    other_hosts: bool
    adapters: bool
    preloaded_adapters: bool
    traces: bool
    images: bool
    pools: bool
    draft_model: bool


class Requirement(NamedTuple):
    """What a flag needs in order to have an effect."""

    is_met: Callable[[Deployment], bool]
    reason: str  # why the flag has no effect, when the requirement is not met


_GPU = Requirement(lambda deployment: deployment.gpu, "the model runs on the CPU")
_GRAPHS = Requirement(
    lambda deployment: deployment.records_graphs, "the reference kernels record no graphs"
)
_NOT_THE_SERVER = Requirement(lambda _: False, "the host that runs the server always comes first")
_HOSTS = Requirement(
    lambda deployment: deployment.other_hosts,
    "other hosts join only if --world-size is above the shards on this one",
)
_LORA = Requirement(
    lambda deployment: deployment.adapters,
    "a merged model, or one that runs through transformers, takes no adapters",
)
_PRELOADED = Requirement(
    lambda deployment: deployment.preloaded_adapters, "there are no --preloaded-adapter-ids"
)
_IMAGES = Requirement(lambda deployment: deployment.images, "the model takes no images")
_POOLS = Requirement(lambda deployment: deployment.pools, "the model only generates text")
_DRAFT = Requirement(lambda deployment: deployment.draft_model, "there is no --draft-model")
_TRACING_ON = Requirement(
    lambda deployment: deployment.traces, "an OTEL_* variable turns tracing off"
)
_COLLECTOR = _TRACING_ON._replace(
    reason="no collector is named, or an OTEL_* variable turns tracing off"
)


class FlagReader(enum.Flag):
    """The commands that use a flag, besides `serve` and `doctor`, which use them all."""

    NONE = 0
    DOWNLOAD = enum.auto()
    CONVERT = enum.auto()
    SHARD = enum.auto()
    OFFLINE = enum.auto()  # the library and `tgi-py batch`


_ENGINE = FlagReader.OFFLINE
_FILES = _ENGINE | FlagReader.DOWNLOAD
_LOCATION = _FILES | FlagReader.CONVERT
_EACH_HOST = _ENGINE | FlagReader.SHARD
_FILES_OF_EACH_HOST = _FILES | FlagReader.SHARD
_ALL = _LOCATION | FlagReader.SHARD


class Flag(NamedTuple):
    """One command-line flag. It sets the field of `Settings` that has its name, if there is one."""

    name: str
    kind: ValueType
    help: str
    auto: str = ""  # describes the default, if the value in `Settings` does not
    also: tuple[str, ...] = ()  # aliases: other flags, and other environment variables
    variants: Mapping[str, ValueType] = {}  # aliases whose value is written in another way
    own_variable: bool = True  # whether the environment variable of its own name is read
    read_by: FlagReader | None = None  # None stands for its group's readers
    requires: tuple[Requirement, ...] = ()

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        aliases = (other for other in self.also if other.startswith("-"))
        return [f"--{self.name}", *aliases, *self.variants]

    def kind_of(self, spelling: str) -> ValueType:
        return self.variants.get(spelling, self.kind)

    @property
    def variables(self) -> list[str]:
        own = [self.field.upper()] if self.own_variable else []
        return own + [other for other in self.also if not other.startswith("-")]


def _group(read_by: FlagReader, *flags: Flag) -> tuple[Flag, ...]:
    """A section of --help. `read_by` is the default for flags that do not set their own."""
    return tuple(flag._replace(read_by=read_by) if flag.read_by is None else flag for flag in flags)


_SOURCE = choice("hub", "s3", "local", refused={"pbase": "pbase is Predibase's hosted service"})
_DTYPE = choice(
    *("float16", "bfloat16", "float32"),
    aliases={"b-float16": "bfloat16", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
    | {"half": "float16", "float": "float32"},
)
_QUANTIZE = choice(
    *("int8", "int4", "eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8"),
    *("gptq", "marlin", "awq", "compressed-tensors", "fp8-kv"),
    aliases={"fp8_kv": "fp8-kv", "awq_marlin": "awq", "gptq_marlin": "gptq"},
    refused={"hqq": "there are no kernels for HQQ", "exl2": "there are no kernels for EXL2"},
)
_KV_DTYPE = choice(
    "auto",
    "int8",
    "fp8_e4m3fn",
    "fp8_e5m2",
    aliases=dict.fromkeys(("fp8", "fp8_e4m3"), "fp8_e4m3fn"),
)
_WORDS = list_of(text("NAME"))._replace(nargs="+")  # with spaces between them, as vLLM takes them
_POSITIVE = number("X", "a number above 0", lambda value: value > 0)
_SECONDS = number("SECONDS", "a number of seconds, 0 or more", lambda value: value >= 0)
_FRACTION_BELOW_ONE = number("FRACTION", "a number from 0 to below 1", lambda value: 0 <= value < 1)

# fmt: off
MODEL = _group(
    _FILES,
    Flag("model-id", text("ID"), "A Hub id, a folder, a GGUF file, or s3://bucket/prefix",
         also=("--model", "HF_MODEL_ID"), read_by=_LOCATION),
    Flag("revision", text("REVISION"), "A branch, tag or commit", "main",
         also=("HF_MODEL_REVISION",), read_by=_LOCATION),
    Flag("source", _SOURCE, "Where to look for an id that is neither a folder nor an s3:// URL",
         read_by=_LOCATION),
    Flag("huggingface-hub-cache", FOLDER, "Where downloads are kept", "the Hub's cache",
         also=("--download-dir",), read_by=_ALL),
    Flag("weights-cache-override", text("FOLDER"), "Take the weights from this folder",
         read_by=_FILES_OF_EACH_HOST),
    Flag("tokenizer-config-path", text("FILE"), "Use this tokenizer_config.json and its template"),
    Flag("chat-template", text("FILE"), "Use this Jinja chat template: a file, or the text itself",
         "the model's", own_variable=False, also=("TGI_CHAT_TEMPLATE",)),
    Flag("generation-config", choice("auto", "none", aliases={"vllm": "none"}),
         "With auto, sampled requests take their defaults from generation_config.json",
         own_variable=False, also=("TGI_GENERATION_CONFIG",), read_by=_ENGINE),
    Flag("served-model-name", _WORDS, "The model's name in the API; further names are aliases",
         "--model-id", read_by=_ENGINE),
    Flag("strict-model-name", SWITCH,
         "Answer 404 to a `model` that is neither the model's name nor an adapter's",
         read_by=_ENGINE),
    Flag("s3-mirror", BUCKET, "Read from this mirror of the Hub, and upload missing files to it"),
    Flag("no-cache", SWITCH, "Stream the weights to memory, and write nothing to disk",
         read_by=_LOCATION),
    Flag("packed-cache-size", integer(0, 2**63 - 1, "BYTES"),
         "Disk space for quantised weights that a CPU has packed, which speeds later starts; 0 is "
         "off"),
    Flag("trust-remote-code", SWITCH, "Let a model of an unknown architecture run its own code",
         also=("HF_MODEL_TRUST_REMOTE_CODE",)),
    Flag("model-impl", choice("auto", "transformers", aliases={"vllm": "auto"}),
         "With transformers, a built-in family runs through that library too: slower, but Llama 4 "
         "then takes images"),
)
COMPUTE = _group(
    _ENGINE,
    Flag("device", choice("auto", "cuda", "cpu"), "The device; auto prefers a GPU",
         read_by=_EACH_HOST),
    Flag("kernels", choice("auto", "reference", "triton"),
         "The kernel backend; reference is plain torch, and slow"),
    Flag("dtype", or_auto(_DTYPE), "The data type of the weights", "the checkpoint's"),
    Flag("quantize", _QUANTIZE, "Quantize the weights at load, or name the checkpoint's format",
         "the checkpoint's", also=("--quantization", "-q", "HF_MODEL_QUANTIZE")),
    Flag("kv-cache-dtype", _KV_DTYPE, "Quantize the KV cache to 8 bits", "16 bits"),
    Flag("rope-scaling", choice("linear", "dynamic"), "RoPE scaling, to extend the context",
         "the model's"),
    Flag("rope-factor", _POSITIVE, "The RoPE scaling factor", "the model's"),
    Flag("threads", integer(1, 1024), "CPU threads for each shard", "the usable cores"),
    Flag("cuda-graphs", BATCH_SIZES, "Batch sizes to capture as CUDA graphs; 0 is off",
         "a range of sizes", variants={"--enforce-eager": switch_to(())}, requires=(_GPU, _GRAPHS)),
    Flag("cuda-memory-fraction", FRACTION, "The fraction of each GPU's memory to use",
         also=("--gpu-memory-utilization",), requires=(_GPU,)),
    Flag("speculate", integer(0, 15),
         "Maximum draft tokens per step for speculative decoding; 0 is off", "adaptive",
         also=("--num-speculative-tokens",)),
    Flag("draft-model", text("ID"),
         "What drafts for speculative decoding: a small model with the same tokenizer, or Medusa "
         "heads",
         also=("--speculative-model",), read_by=_FILES),
    Flag("draft-revision", text("REVISION"), "A branch, tag or commit of --draft-model", "main",
         read_by=_FILES, requires=(_DRAFT,)),
    Flag("draft-quantize", choice("none", "int8", "int4"), "Quantize the draft model at load",
         "int8 on a CPU", requires=(_DRAFT,)),
    Flag("mtp", BOOLEAN,
         "Draft with the checkpoint's multi-token prediction head, if there is no --draft-model",
         own_variable=False, also=("TGI_MTP",)),
    Flag("prefix-caching", BOOLEAN, "Prefix caching: reuse the KV cache of shared prompt prefixes",
         also=("--enable-prefix-caching",),
         variants={"--no-enable-prefix-caching": switch_to(False)}),
    Flag("watermark-gamma", FRACTION, "The fraction of the vocabulary that a watermark favours"),
    Flag("watermark-delta", _POSITIVE, "The bias that a watermark adds to the favoured logits"),
)
SHARDS = _group(
    _EACH_HOST,
    Flag("num-shard", integer(1, 1024), "Tensor parallel shards on this host",
         "one for each visible GPU", also=("--tensor-parallel-size", "-tp", "SM_NUM_GPUS")),
    Flag("sharded", BOOLEAN, "true requires tensor parallelism; false means one shard"),
    Flag("world-size", integer(1, 1024), "The tensor parallel size across all hosts",
         "--num-shard", read_by=_ENGINE, requires=(_HOSTS,)),
    Flag("rank", integer(0, 1023), "This host's rank among the hosts", also=("NODE_RANK",),
         requires=(_NOT_THE_SERVER,)),
    Flag("master-addr", text("HOST"), "The host that runs `tgi-py serve`", requires=(_HOSTS,)),
    Flag("master-port", integer(1, 65534, "PORT"), "Hosts connect on this port and the next",
         requires=(_HOSTS,)),
    Flag("shard-secret", text("SECRET"), "The secret that other hosts need in order to join",
         requires=(_HOSTS,)),
    Flag("shard-timeout", _POSITIVE._replace(metavar="SECONDS"),
         "Restart a shard that does not respond for this long"),
)
LIMITS = _group(
    _ENGINE,
    Flag("max-concurrent-requests", COUNT, "Requests beyond this many get 429"),
    Flag("max-total-tokens", integer(2), "Tokens in one prompt and its output",
         "what the model and memory allow",
         variants={"--max-model-len": or_auto(with_suffixes(integer(2)), "-1")}),
    Flag("max-input-tokens", COUNT, "Tokens in one prompt", "one less than the total",
         also=("--max-input-length", "MAX_INPUT_LENGTH")),
    Flag("max-batch-prefill-tokens", COUNT,
         "The token budget of a step; longer prompts use chunked prefill", "depends on the device",
         variants={"--max-num-batched-tokens": with_suffixes(COUNT)}),
    Flag("max-batch-total-tokens", COUNT, "Tokens in the KV cache", "what memory allows"),
    Flag("max-batch-size", COUNT, "Sequences in the running batch", "depends on the device",
         also=("--max-num-seqs",)),
    Flag("state-cache-size", COUNT,
         "Recurrent states that a hybrid or Mamba model keeps: one for each running sequence, and "
         "the rest as snapshots for prefix caching", "what memory allows"),
    Flag("max-best-of", COUNT, "The largest `best_of` or `n`"),
    Flag("max-stop-sequences", integer(0), "Stop strings in a request"),
    Flag("max-top-n-tokens", integer(0), "The most alternatives that a request may ask for a token",
         also=("--max-logprobs",)),
    Flag("max-client-batch-size", COUNT, "Prompts in one request"),
    Flag("payload-limit", BYTES, "The size of a request's body"),
    Flag("disable-grammar-support", SWITCH, "Refuse structured output and tool calling"),
)
EMBEDDINGS = _group(
    _ENGINE,
    Flag("embedding-dim", COUNT, "Keep only the first so many values of an embedding",
         "the model's width"),
    Flag("auto-truncate", SWITCH,
         "Cut a text to embed, rerank or classify that is too long, unless the request says not to",
         requires=(_POOLS,)),
    Flag("openai-token-ids", SWITCH,
         "Read the token ids of /v1/embeddings as OpenAI's, which LangChain sends, for any `model`",
         requires=(_POOLS,)),
)
IMAGES = _group(
    _ENGINE,
    Flag("max-images", integer(0), "Images in one request; 0 serves text alone",
         variants={"--limit-mm-per-prompt": IMAGE_COUNT}),
    Flag("max-image-bytes", BYTES, "The size of an image's file", requires=(_IMAGES,)),
    Flag("image-payload-limit", BYTES, "The size of a request's body, if the model takes images",
         "--payload-limit if that is given, or else 32000000"),
    Flag("max-image-pixels", COUNT, "An image's width times its height", requires=(_IMAGES,)),
    Flag("allow-images-from", NETWORK_PLACES,
         "Where images' URLs may point: public, none, networks such as 10.0.0.0/8, or hosts' names",
         "public", variants={"--allowed-media-domains": NETWORK_PLACES._replace(nargs="+")},
         requires=(_IMAGES,)),
    Flag("image-fetch-timeout", _POSITIVE._replace(metavar="SECONDS"),
         "The time to download an image, with its redirects", requires=(_IMAGES,)),
    Flag("inline-images", BOOLEAN, "Read `![](URL)` in a plain prompt as an image",
         "true, except for Gemma 3", requires=(_IMAGES,)),
    Flag("image-processor-kwargs", JSON_OBJECT,
         "Override the image processor's config, as to shrink images", "the model's",
         also=("--mm-processor-kwargs",), requires=(_IMAGES,)),
    Flag("image-pixel-cache-size", integer(0, 2**63 - 1, "BYTES"),
         "Memory for resized images, so that a chat's next turn decodes none", requires=(_IMAGES,)),
    Flag("image-cache-size", BYTES,
         "Memory for the vision tower's outputs, which must hold one request's images",
         "256 MiB to 2 GiB, by the model", requires=(_IMAGES,)),
)
ADAPTERS = _group(
    _FILES,
    Flag("lora-adapters", list_of(text("ID[=PATH][@REVISION]")), "LoRA adapters to load at start",
         variants={"--lora-modules": _WORDS}),
    Flag("adapter-id", text("ID"), "The adapter for requests that name none"),
    Flag("merge-adapter-weights", SWITCH, "Merge that adapter into the model, and load no other"),
    Flag("adapter-source", _SOURCE, "Where to look for adapters"),
    Flag("default-adapter-source", _SOURCE, "Where to look for adapters that requests name",
         "--adapter-source", requires=(_LORA,)),
    Flag("preloaded-adapter-ids", list_of(text("ID")), "Adapters to load at start (LoRAX's flag)"),
    Flag("preloaded-adapter-source", _SOURCE, "Where to look for preloaded adapters",
         "--adapter-source", requires=(_PRELOADED,)),
    Flag("allow-adapters-from", list_of(text("PLACE")),
         "Where requests may load adapters from: hub, hub:ORG, s3://bucket/prefix or a folder",
         "nowhere; lorax: the Hub and --adapter-source", requires=(_LORA,)),
    Flag("max-active-adapters", COUNT, "Adapters on the device at once", also=("--max-loras",),
         requires=(_LORA,)),
    Flag("adapter-memory-fraction", _FRACTION_BELOW_ONE,
         "The fraction of memory reserved for adapters", requires=(_LORA,)),
    Flag("max-adapter-rank", COUNT, "The largest rank of an adapter", also=("--max-lora-rank",),
         requires=(_LORA,)),
    Flag("max-adapter-bytes", BYTES, "The largest size of an adapter"),
)
SERVING = _group(
    FlagReader.NONE,
    Flag("hostname", text("ADDRESS"), "The address to listen on", also=("--host",)),
    Flag("port", PORT, "The HTTP port; 0 takes a free one", also=("-p", "AIP_HTTP_PORT")),
    Flag("grpc-port", PORT, "The gRPC port", "no gRPC"),
    Flag("api-key", text("KEY"), "Callers must send this as a Bearer token, or in `x-api-key`"),
    Flag("admin-key", text("KEY"), "Enables the routes that load and unload adapters"),
    Flag("response-store-size", integer(0, 2**63 - 1, "BYTES"),
         "Memory for the responses that `previous_response_id` may name; 0 keeps none"),
    Flag("cors-allow-origin", list_of(text("ORIGIN")), "Origins that browsers may call from",
         "any", variants={"--allowed-origins": JSON_LIST}),
    Flag("cors-allow-header", list_of(text("HEADER")), "Headers that browsers may send"),
    Flag("cors-allow-method", list_of(text("METHOD")), "Methods that browsers may use"),
    Flag("cors-expose-header", list_of(text("HEADER")), "Headers that browsers may read"),
    Flag("cors-allow-credentials", BOOLEAN, "Let browsers send cookies"),
    Flag("graceful-termination-timeout", _SECONDS, "How long to drain requests after SIGTERM",
         also=("-g",), read_by=FlagReader.SHARD),
    Flag("mode", choice(*MODES), "Whose defaults and conventions to follow where they differ",
         "tgi; openai with MODEL as an argument",
         also=("TGI_MODE",), own_variable=False, read_by=_ENGINE),
    Flag("download-only", SWITCH, "Fetch the model and exit, as `tgi-py download` does"),
)
TELEMETRY = _group(
    _ALL,
    Flag("json-output", SWITCH, "Log in JSON, with trace ids"),
    Flag("log-level", LOG_LEVEL, "The minimum level to log"),
    Flag("otlp-endpoint", ADDRESS, "Send spans to this OpenTelemetry collector",
         also=("--otlp-traces-endpoint",), read_by=_FILES_OF_EACH_HOST, requires=(_TRACING_ON,)),
    Flag("otlp-service-name", text("NAME"), "The service name in spans",
         also=("OTEL_SERVICE_NAME",), read_by=_FILES_OF_EACH_HOST, requires=(_COLLECTOR,)),
    Flag("env", SWITCH, "Log the versions and the hardware", also=("-e",), own_variable=False),
)
# fmt: on

GROUPS = {
    "Model": MODEL,
    "Compute": COMPUTE,
    "Shards": SHARDS,
    "Limits": LIMITS,
    "Images": IMAGES,
    "Embeddings": EMBEDDINGS,
    "Adapters": ADAPTERS,
    "Serving": SERVING,
    "Telemetry": TELEMETRY,
}
FLAGS = tuple(flag for group in GROUPS.values() for flag in group)
