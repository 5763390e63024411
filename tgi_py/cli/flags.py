"""Every flag that does something. Help and docs/configuration.md are made from this table."""

from typing import Any, NamedTuple

from tgi_py.cli.values import (
    ADDRESS,
    BATCH_SIZES,
    BOOLEAN,
    BUCKET,
    BYTES,
    COUNT,
    FOLDER,
    FRACTION,
    LOG_LEVEL,
    PORT,
    SWITCH,
    Kind,
    choice,
    number,
    several,
    text,
    whole,
)


class Flag(NamedTuple):
    """It sets the field of `Settings` that has its name, if there is one."""

    name: str
    kind: Kind
    help: str
    auto: str = ""  # what happens when it is left out, where the default does not say
    also: tuple[str, ...] = ()  # other spellings, and other variables
    own_variable: bool = True

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")

    @property
    def spellings(self) -> list[str]:
        return [f"--{self.name}", *(other for other in self.also if other.startswith("-"))]

    @property
    def variables(self) -> list[str]:
        own = [self.field.upper()] if self.own_variable else []
        return own + [other for other in self.also if not other.startswith("-")]


# Where the defaults of `--mode lorax` differ.
LORAX_DEFAULTS: dict[str, Any] = {
    "max_concurrent_requests": 1024,
    "otlp_service_name": "lorax.router",
}

_SOURCE = choice("hub", "s3", "local", refused={"pbase": "pbase is Predibase's hosted service"})
_DTYPE = choice(
    *("float16", "bfloat16", "float32"),
    spellings={"b-float16": "bfloat16", "bf16": "bfloat16", "fp16": "float16", "fp32": "float32"},
)
_QUANTIZE = choice(
    *("int8", "int4", "eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8"),
    *("gptq", "marlin", "awq", "compressed-tensors", "fp8-kv"),
    spellings={"fp8_kv": "fp8-kv"},
    refused={"hqq": "there are no kernels for HQQ", "exl2": "there are no kernels for EXL2"},
)
_KV_DTYPE = choice("auto", "int8", "fp8_e4m3fn", "fp8_e5m2", spellings={"fp8": "fp8_e4m3fn"})
_POSITIVE = number("X", "a number above 0", lambda value: value > 0)
_SECONDS = number("SECONDS", "a number of seconds, 0 or more", lambda value: value >= 0)
_SHARE = number("FRACTION", "a number from 0 to below 1", lambda value: 0 <= value < 1)

# fmt: off
MODEL = (
    Flag("model-id", text("ID"), "A Hub id, a folder, or s3://bucket/prefix",
         also=("HF_MODEL_ID",)),
    Flag("revision", text("REVISION"), "A branch, tag or commit", "main",
         also=("HF_MODEL_REVISION",)),
    Flag("source", _SOURCE, "Where to look for an id that is neither a folder nor an s3:// URL"),
    Flag("huggingface-hub-cache", FOLDER, "Where downloads are kept", "the Hub's cache"),
    Flag("weights-cache-override", text("FOLDER"), "Take the weights from this folder"),
    Flag("tokenizer-config-path", text("FILE"), "Use this tokenizer_config.json and its template"),
    Flag("s3-mirror", BUCKET, "Read from this mirror of the Hub, and fill it with what it lacks"),
    Flag("no-cache", SWITCH, "Stream the weights to memory, and write nothing to disk"),
    Flag("trust-remote-code", SWITCH, "Let a model of no known family run its own code",
         also=("HF_MODEL_TRUST_REMOTE_CODE",)),
)
COMPUTE = (
    Flag("device", choice("auto", "cuda", "cpu"), "What to run on; auto prefers a GPU"),
    Flag("kernels", choice("auto", "reference", "triton"),
         "The back end; reference is plain torch, and slow"),
    Flag("dtype", _DTYPE, "The type of the weights", "the checkpoint's"),
    Flag("quantize", _QUANTIZE, "Round the weights at load, or name the checkpoint's format",
         "the checkpoint's", also=("HF_MODEL_QUANTIZE",)),
    Flag("kv-cache-dtype", _KV_DTYPE, "Keep the KV cache in 8 bits", "16 bits"),
    Flag("rope-scaling", choice("linear", "dynamic"), "Stretch the context", "the model's"),
    Flag("rope-factor", _POSITIVE, "How far to stretch it", "the model's"),
    Flag("threads", whole(1, 1024), "Threads of each shard on the CPU", "the usable cores"),
    Flag("cuda-graphs", BATCH_SIZES, "Batch sizes to record as CUDA graphs; 0 is off",
         "a range of sizes"),
    Flag("cuda-memory-fraction", FRACTION, "The share of each GPU's memory to use"),
    Flag("speculate", whole(0, 15), "The most tokens to draft in a step; 0 is off",
         "on, as far as it pays"),
    Flag("prefix-caching", BOOLEAN, "Reuse the KV cache of prompts that begin alike"),
    Flag("watermark-gamma", FRACTION, "The share of the vocabulary that a watermark favours"),
    Flag("watermark-delta", _POSITIVE, "What a watermark adds to those logits"),
)
SHARDS = (
    Flag("num-shard", whole(1, 1024), "Shards on this host", "one for each visible GPU",
         also=("SM_NUM_GPUS",)),
    Flag("sharded", BOOLEAN, "true insists on several shards; false means one"),
    Flag("world-size", whole(1, 1024), "Shards on all hosts together", "those on this host"),
    Flag("rank", whole(0, 1023), "This host's place among the hosts", also=("NODE_RANK",)),
    Flag("master-addr", text("HOST"), "The host that runs `tgi-py serve`"),
    Flag("master-port", whole(1, 65534, "PORT"), "Hosts meet on this port and the next"),
    Flag("shard-secret", text("SECRET"), "What shards on other hosts must know to join"),
    Flag("shard-timeout", _POSITIVE._replace(shown="SECONDS"),
         "Restart a shard that is silent for this long"),
)
LIMITS = (
    Flag("max-concurrent-requests", COUNT, "Requests beyond this many get 429"),
    Flag("max-total-tokens", whole(2), "Tokens in one prompt and its answer",
         "what the model and memory allow"),
    Flag("max-input-tokens", COUNT, "Tokens in one prompt", "one less than the total",
         also=("--max-input-length", "MAX_INPUT_LENGTH")),
    Flag("max-batch-prefill-tokens", COUNT, "Tokens in one step; a longer prompt takes several",
         "by the device"),
    Flag("max-batch-total-tokens", COUNT, "Tokens in the KV cache", "what memory allows"),
    Flag("max-batch-size", COUNT, "Requests that run at once", "by the device"),
    Flag("max-best-of", COUNT, "The largest `best_of`"),
    Flag("max-stop-sequences", whole(0), "Stop strings in a request"),
    Flag("max-top-n-tokens", whole(0), "The largest `top_n_tokens`"),
    Flag("max-client-batch-size", COUNT, "Prompts in one request"),
    Flag("payload-limit", BYTES, "The size of a request's body"),
    Flag("disable-grammar-support", SWITCH, "Refuse schemas, regular expressions and tools"),
)
ADAPTERS = (
    Flag("lora-adapters", several(text("ID[=PATH][@REVISION]")), "Adapters to load at start"),
    Flag("adapter-id", text("ID"), "The adapter for requests that name none"),
    Flag("merge-adapter-weights", SWITCH, "Merge that adapter into the model, and load no other"),
    Flag("adapter-source", _SOURCE, "Where adapters are looked for"),
    Flag("default-adapter-source", _SOURCE, "The same, for those that requests name",
         "--adapter-source"),
    Flag("preloaded-adapter-ids", several(text("ID")), "Adapters to load at start, in LoRAX's way"),
    Flag("preloaded-adapter-source", _SOURCE, "Where those are looked for", "--adapter-source"),
    Flag("allow-adapters-from", several(text("PLACE")),
         "Where requests may load adapters from: hub, hub:ORG, s3://bucket/prefix or a folder",
         "nowhere; LoRAX: the Hub and --adapter-source"),
    Flag("max-active-adapters", COUNT, "Adapters on the device at once"),
    Flag("adapter-memory-fraction", _SHARE, "The share of memory that is kept for them"),
    Flag("max-adapter-rank", COUNT, "The largest rank of an adapter"),
    Flag("max-adapter-bytes", BYTES, "The largest size of an adapter"),
)
SERVING = (
    Flag("hostname", text("ADDRESS"), "The address to listen on"),
    Flag("port", PORT, "The HTTP port; 0 takes a free one", also=("-p", "AIP_HTTP_PORT")),
    Flag("grpc-port", PORT, "The gRPC port", "no gRPC"),
    Flag("api-key", text("KEY"), "Callers must send this as a Bearer token"),
    Flag("admin-key", text("KEY"), "Opens the routes that load and unload adapters"),
    Flag("cors-allow-origin", several(text("ORIGIN")), "Origins that browsers may call from",
         "any"),
    Flag("cors-allow-header", several(text("HEADER")), "Headers that they may send"),
    Flag("cors-allow-method", several(text("METHOD")), "Methods that they may use"),
    Flag("cors-expose-header", several(text("HEADER")), "Headers that they may read"),
    Flag("cors-allow-credentials", BOOLEAN, "Let them send cookies"),
    Flag("graceful-termination-timeout", _SECONDS, "How long requests may run on after SIGTERM",
         also=("-g",)),
    Flag("mode", choice("tgi", "lorax"), "Whose way wins where the two differ",
         also=("TGI_MODE",), own_variable=False),
    Flag("download-only", SWITCH, "Fetch the model and exit, as `tgi-py download` does"),
)
TELEMETRY = (
    Flag("json-output", SWITCH, "Log in JSON, with trace ids"),
    Flag("log-level", LOG_LEVEL, "The least that is logged"),
    Flag("otlp-endpoint", ADDRESS, "Send spans to this OpenTelemetry collector"),
    Flag("otlp-service-name", text("NAME"), "The service that the spans name",
         also=("OTEL_SERVICE_NAME",)),
    Flag("env", SWITCH, "Log the versions and the hardware", also=("-e",), own_variable=False),
)
# fmt: on

GROUPS = {
    "Model": MODEL,
    "Compute": COMPUTE,
    "Shards": SHARDS,
    "Limits": LIMITS,
    "Adapters": ADAPTERS,
    "Serving": SERVING,
    "Telemetry": TELEMETRY,
}
FLAGS = tuple(flag for group in GROUPS.values() for flag in group)
