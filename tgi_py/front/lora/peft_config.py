"""Reads a PEFT adapter's config and tensor names."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NoReturn

import msgspec
import regex

from tgi_py.errors import Fault
from tgi_py.protocol.lora_payload import TensorLocation, module_key
from tgi_py.specs.tensors import TOWERS

log = logging.getLogger(__name__)

Rank = Annotated[int, msgspec.Meta(gt=0)]

# Options that matter only in training, or that the saved tensors already show.
_IGNORED_OPTIONS = {
    "auto_mapping", "base_model_name_or_path", "bias", "enable_lora",
    "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern", "lora_bias",
    "lora_dropout", "megatron_config", "megatron_core", "merge_weights", "peft_version",
    "qalora_group_size", "revision", "runtime_config", "task_type", "velora_config",
}  # fmt: skip
# The rest of PEFT's options. It ignores a key that it does not know, and so do we.
_UNSUPPORTED_OPTIONS = {
    "alora_invocation_tokens", "arrow_config", "astra_config", "corda_config", "kasa_config",
    "layer_replication", "loftq_config", "lora_ga_config", "monteclora_config",
    "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora",
}  # fmt: skip
# The other ways to initialise an adapter change the base weights too.
_SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")

_TENSOR = regex.compile(r"(?:base_model\.model\.)?(.+?)\.((?:lora_|base_layer\.).*|weight|bias)")
_FIELDS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "b_bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
    "base_layer.bias": "bias",
    "bias": "bias",
    "base_layer.weight": "weight",
    "weight": "weight",
}
_PATTERN_SECONDS = 5
CLASSIFIER = regex.compile(r"^(pre_classifier|classifier|score)(\.|$)")  # its modules


class LoraConfig(msgspec.Struct):
    """The fields of adapter_config.json that affect inference, with PEFT's names and defaults."""

    peft_type: str = "LORA"
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: str | list[str] = "all-linear"
    exclude_modules: str | list[str] = []
    layers_to_transform: int | list[int] = []
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False


def unsupported(what: str) -> NoReturn:
    remedy = "merge it into the model with PEFT's merge_and_unload(), and serve that"
    raise Fault("adapter-unsupported", f"The adapter {what}, which is not supported", remedy)


def damaged(problem: str) -> NoReturn:
    raise Fault("adapter-damaged", problem, "save it again with PEFT's save_pretrained()")


def read_config(raw: Any, *, quiet: bool = False) -> LoraConfig:
    """Parses adapter_config.json, and refuses any option of PEFT's that is set but not supported.

    Other keys get a warning, unless `quiet`.
    """
    if not isinstance(raw, dict):
        damaged("adapter_config.json is not a JSON object")
    try:
        config = msgspec.convert({k: v for k, v in raw.items() if v is not None}, LoraConfig)
    except msgspec.ValidationError as error:
        damaged(f"adapter_config.json is wrong: {error}")
    if config.peft_type != "LORA":
        unsupported(f"has the peft_type {config.peft_type:.50}")
    if config.init_lora_weights not in _SUPPORTED_INITS:
        unsupported(f"sets init_lora_weights to {config.init_lora_weights!r:.50}")
    others = [key for key, value in raw.items() if value and key not in config.__struct_fields__]
    for option in others:
        if option in _UNSUPPORTED_OPTIONS:
            unsupported(f"sets {option}")
    if not quiet and (unknown := [key for key in others if key not in _IGNORED_OPTIONS]):
        log.warning(
            "adapter_config.json has keys that PEFT 0.22 does not know, which are ignored: %.300s",
            ", ".join(map(repr, unknown)),
        )
    return config


class ModuleOptions:
    """Resolves the config for each module: whether it is targeted, its rank and its scale.

    The patterns may come from an untrusted caller, so matching them has a time limit.
    """

    def __init__(self, config: LoraConfig) -> None:
        self.config = config
        self._deadline = time.monotonic() + _PATTERN_SECONDS

    def applies_to(self, module: str) -> bool:
        config = self.config
        if self._is_named_by(config.exclude_modules, module):
            return False
        if isinstance(targets := config.target_modules, str):
            return targets == "all-linear" or self._is_named_by(targets, module)
        layers = config.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        in_layers = not layers or module_key(module).partition(".")[0] in map(str, layers)
        return module in targets or (in_layers and self._is_named_by(targets, module))

    def rank(self, module: str) -> int:
        return int(self._first_match(self.config.rank_pattern, module, self.config.r))

    def scale(self, module: str, rank: int) -> float:
        alpha = self._first_match(self.config.alpha_pattern, module, self.config.lora_alpha)
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    def _first_match(self, patterns: Mapping[str, float], module: str, default: float) -> float:
        values = (v for key, v in patterns.items() if self._matches(rf"(.*\.)?({key})", module))
        return next(values, default)

    def _is_named_by(self, names: str | list[str], module: str) -> bool:
        if isinstance(names, str):
            return self._matches(names, module)
        return f".{module}".endswith(tuple(f".{name}" for name in names))

    def _matches(self, pattern: str, module: str) -> bool:
        try:
            # The compiler unrolls counted repeats, and no timeout covers that.
            seconds_left = self._deadline - time.monotonic()
            if (
                seconds_left <= 0
                or len(pattern) > 4096
                or regex.search(r"\{[\d,]*\d\d|\)\{", pattern)
            ):
                raise TimeoutError("it is too costly")
            return bool(regex.fullmatch(pattern, module, timeout=seconds_left, concurrent=True))
        except (regex.error, TimeoutError, RecursionError) as error:
            damaged(f"adapter_config.json has the unusable pattern {pattern!r:.80} ({error})")


def whole_tensors(names: Iterable[str]) -> dict[tuple[str, str], str]:
    """The names of the tensors that replace a module's own, by module and "weight" or "bias"."""
    return {key: name for key, name in _fields(names).items() if key[1] in ("weight", "bias")}


def _fields(names: Iterable[str]) -> dict[tuple[str, str], str]:
    """Each tensor's name, by its module and its field of `LoraTarget`."""
    fields: dict[tuple[str, str], str] = {}
    for name in names:
        # Older PEFT saved a module of `modules_to_save` up to three times: as trained, under two
        # names, and as it was. Some trainers also leave the adapter's name in.
        if TOWERS.search(name) or ".original_module." in name:
            continue
        plain = name.replace(".default.", ".").replace(".modules_to_save.", ".")
        match = len(name) < 300 and _TENSOR.fullmatch(plain)
        if not match or match[2] not in _FIELDS:
            unsupported(f"has the tensor {name:.300}")
        key = match[1], _FIELDS[match[2]]
        if key not in fields or ".modules_to_save." not in name:
            fields[key] = name
    return fields


def by_module(tensors: Mapping[str, TensorLocation]) -> dict[str, dict[str, TensorLocation]]:
    """An adapter's tensors by module, and then by their field of `LoraTarget`."""
    modules: dict[str, dict[str, TensorLocation]] = {}
    for (module, field), name in _fields(tensors).items():
        if tensors[name].dtype not in ("float32", "float16", "bfloat16"):
            unsupported(f"stores {name} as {tensors[name].dtype}")
        modules.setdefault(module, {})[field] = tensors[name]
    return modules
