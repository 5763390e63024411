"""What fits on common GPUs, calculated by the estimate that `tgi-py doctor` uses."""

from tgi_py.cli.bench.report import Table
from tgi_py.settings import Settings
from tgi_py.specs import choose_dtypes, estimate_memory, spec_from_config
from tgi_py.system.devices import Gpu

GIB = 1 << 30
RESERVED = 3 * GIB  # on each GPU: CUDA's context, a step's buffers and the graphs
CONTEXT = 4096
GPUS = {"L4, A10G": 22, "L40S": 44, "A100, H100": 79, "H200": 139}  # usable GiB

_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads"),
)
MODELS = {
    "Mistral-7B": (4096, 14336, 32, 32, 8),
    "Llama-2-13B": (5120, 13824, 40, 40, 40),
    "Llama-2-70B": (8192, 28672, 80, 64, 8),
}


def row(name: str, quantize: str | None) -> list[str]:
    settings = Settings(quantize=quantize)
    config = dict(zip(_FIELDS, MODELS[name], strict=True))
    spec = spec_from_config(config | {"model_type": "llama", "vocab_size": 32000}, settings)
    assert spec
    dtypes = choose_dtypes(settings, "bfloat16", Gpu("any with bfloat16", 0, (8, 0)))
    estimates = {
        num_shards: estimate_memory(spec, dtypes, num_shards) for num_shards in (1, 2, 4, 8)
    }

    def describe_fit(memory: int) -> str:
        """The fewest GPUs that hold two whole contexts, and the tokens that they hold."""
        for num_shards, estimate in estimates.items():
            free = (memory - RESERVED - max(estimate.weights)) * (
                1 - settings.adapter_memory_fraction
            )
            if (tokens := free / max(estimate.kv_per_token)) >= 2 * CONTEXT:
                return f"{num_shards}: {tokens / 1000:,.0f}k"
        return "no"

    sizes = [f"{estimates[1].weights[0] / GIB:.1f}", f"{estimates[1].kv_per_token[0] / 1024:.0f}"]
    return [name, quantize or "16-bit", *sizes, *(describe_fit(gib * GIB) for gib in GPUS.values())]


if __name__ == "__main__":
    gpus = [f"{name} ({gib} GiB)" for name, gib in GPUS.items()]
    table = Table(["Model      ", "Weights", "In GiB", "KV, KiB a token", *gpus])
    for model in MODELS:
        for scheme in (None, "int8", "int4"):
            table.add(row(model, scheme))
