"""Flags of TGI, LoRAX and vLLM that are ignored or refused. Their `help` says why."""

from tgi_py.settings.flags import Flag
from tgi_py.settings.values import BOOLEAN, SWITCH, text

_VALUE = text("VALUE")
_EVERY_STEP = "continuous batching admits requests at every step"
_CHUNKS = "chunked prefill is always on; see --max-batch-prefill-tokens"
_GRAPHS = "steps are recorded and replayed by default; see --cuda-graphs"
_KERNELS = "the kernels follow from the device; see --kernels"
_MEMORY = "memory is measured at start; see --cuda-memory-fraction"
_SPECULATION = "speculative decoding is on by default, and adaptive; see --speculate"
_NO_STATISTICS = "no usage statistics or crash reports are ever sent"
_NO_TUNNEL = "no ngrok tunnel is built in, so run ngrok beside the server"
_NO_PARSERS = "tool calls and reasoning are read in the notation of the model's chat template"

# vLLM reads no variable for a flag, and names such as SEED belong to other programs.
_OF_VLLM = (
    Flag("enable-auto-tool-choice", SWITCH, _NO_PARSERS),
    Flag("tool-call-parser", _VALUE, _NO_PARSERS),
    Flag("reasoning-parser", _VALUE, _NO_PARSERS),
    Flag("enable-lora", SWITCH, "adapters are always available"),
    Flag("enable-chunked-prefill", SWITCH, _CHUNKS),
    Flag("enable-tokenizer-info-endpoint", SWITCH, "/tokenizer_info is always served"),
    Flag("enable-prompt-tokens-details", SWITCH, "usage always counts the cached tokens"),
    Flag("guided-decoding-backend", _VALUE, "grammars always run on llguidance"),
    Flag("disable-log-requests", SWITCH, "prompts are never logged; see --log-level"),
    Flag("swap-space", _VALUE, "a preempted request is computed again, not swapped out"),
    Flag("scheduling-policy", _VALUE, "requests always start by `priority`, then by arrival"),
    Flag("block-size", _VALUE, "the kernels set the size of a KV block"),
    Flag("seed", _VALUE, "each request has its own `seed`"),
)

# Accepted, with a notice.
IGNORED = (
    Flag("waiting-served-ratio", _VALUE, _EVERY_STEP),
    Flag("max-waiting-tokens", _VALUE, _EVERY_STEP),
    Flag("enable-prefill-logprobs", SWITCH, "prompt logprobs are always available"),
    Flag("validation-workers", _VALUE, "long prompts are tokenised in the server's thread pool"),
    Flag("shard-uds-path", _VALUE, "shards use a socket in a private folder"),
    Flag("prometheus-port", _VALUE, "metrics are served at /metrics on --port"),
    Flag("usage-stats", _VALUE, _NO_STATISTICS),
    Flag("disable-usage-stats", SWITCH, _NO_STATISTICS),
    Flag("disable-crash-reports", SWITCH, _NO_STATISTICS),
    Flag("messages-api-enabled", SWITCH, "the chat routes are always served"),
    Flag("disable-custom-kernels", SWITCH, _KERNELS),
    Flag("backend", _VALUE, _KERNELS),
    Flag("disable-sgmv", SWITCH, _KERNELS),
    Flag("enable-cuda-graphs", SWITCH, _GRAPHS),
    Flag("compile", SWITCH, _GRAPHS),
    Flag("compile-batch-size", _VALUE, _GRAPHS),
    Flag("compile-max-batch-size", _VALUE, _GRAPHS),
    Flag("compile-max-rank", _VALUE, _GRAPHS),
    Flag("eager", SWITCH, _GRAPHS),
    Flag("eager-prefill", BOOLEAN, _EVERY_STEP),
    Flag("chunked-prefill", BOOLEAN, _CHUNKS),
    Flag("memory-wiggle-room", _VALUE, _MEMORY),
    Flag("adapter-cycle-time-s", _VALUE, "adapters are swapped as their requests finish"),
    Flag("speculative-tokens", _VALUE, _SPECULATION),
    Flag("speculation-max-batch-size", _VALUE, _SPECULATION),
    *(flag._replace(own_variable=False) for flag in _OF_VLLM),
)
IGNORED_VARIABLES = {
    "ATTENTION": _KERNELS,
    "FLASH_ATTENTION": _KERNELS,
    "USE_FLASH_ATTENTION": _KERNELS,
    "PREFILL_CHUNKING": _CHUNKS,
    "TGI_WIGGLE_ROOM": _MEMORY,
}
REFUSED = (
    Flag("ngrok", SWITCH, _NO_TUNNEL),
    Flag("ngrok-authtoken", _VALUE, _NO_TUNNEL),
    Flag("ngrok-edge", _VALUE, _NO_TUNNEL),
    Flag(
        "speculative-config",
        _VALUE,
        "pass --draft-model and --speculate instead",
        own_variable=False,
    ),
    Flag("predibase-api-token", _VALUE, "Predibase's hosted service is not supported"),
)
