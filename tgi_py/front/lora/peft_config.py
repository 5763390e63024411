"""Reads a PEFT adapter's config and tensor names, and checks them against the model."""

import math
import time
from collections.abc import Mapping
from typing import Annotated, Any, NoReturn

import msgspec
import regex

from tgi_py.errors import Fault
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation, module_key
from tgi_py.specs import DecoderSpec
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import ExpertStack, HeadStack, pieces, projections
from tgi_py.specs.tensors import TOWERS, unused_modules

Rank = Annotated[int, msgspec.Meta(gt=0)]

# Options that matter only in training, or that the saved tensors already show.
_IGNORED_OPTIONS = {
    "auto_mapping", "base_model_name_or_path", "bias", "enable_lora", "ensure_weight_tying",
    "eva_config", "fan_in_fan_out", "inference_mode", "layers_pattern", "lora_bias",
    "lora_dropout", "megatron_config", "megatron_core", "merge_weights", "peft_version",
    "qalora_group_size", "revision", "runtime_config", "task_type", "velora_config",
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


def unsupported(what: str) -> NoReturn:
    remedy = "merge it into the model with PEFT's merge_and_unload(), and serve that"
    raise Fault("adapter-unsupported", f"The adapter {what}, which is not supported", remedy)


def _mismatch(problem: str) -> NoReturn:
    raise Fault("adapter-misfit", problem, "use it with the model that it was trained on")


def _damaged(problem: str) -> NoReturn:
    raise Fault("adapter-damaged", problem, "save it again with PEFT's save_pretrained()")


def read_config(raw: Any) -> LoraConfig:
    """Parses adapter_config.json, and refuses any option that is set but not supported."""
    if not isinstance(raw, dict):
        _damaged("adapter_config.json is not a JSON object")
    try:
        config = msgspec.convert({k: v for k, v in raw.items() if v is not None}, LoraConfig)
    except msgspec.ValidationError as error:
        _damaged(f"adapter_config.json is wrong: {error}")
    if config.peft_type != "LORA":
        unsupported(f"has the peft_type {config.peft_type:.50}")
    if config.init_lora_weights not in _SUPPORTED_INITS:
        unsupported(f"sets init_lora_weights to {config.init_lora_weights!r:.50}")
    for option, value in raw.items():
        if value and option not in _IGNORED_OPTIONS and option not in config.__struct_fields__:
            unsupported(f"sets {option:.50}")
    return config


class _ModuleOptions:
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
            _damaged(f"adapter_config.json has the unusable pattern {pattern!r:.80} ({error})")


class LoraTargets:
    """The modules of one model that adapters can change. `merging` is into its weights."""

    def __init__(self, spec: DecoderSpec, max_rank: int, merging: bool = False) -> None:
        layout = shard_layout(spec)
        assert layout.head is not None
        self._max_rank = max_rank
        self.head, self._embedding = (
            module_key(table.parts[0].module) for table in (layout.head, layout.embedding)
        )
        self._shapes = {
            module_key(part.module): (part.outputs, projection.inputs)
            for piece in pieces(layout)
            if not isinstance(piece, ExpertStack) and piece is not layout.positions
            for projection in projections(piece)
            for part in projection.parts
        }
        self._unused = set(map(module_key, unused_modules(spec)))
        # Latent attention applies these head by head, which the LoRA kernels cannot follow.
        self._merge_only = {
            module_key(piece.projection.parts[0].module)
            for piece in pieces(layout)
            if isinstance(piece, HeadStack) and not merging
        }

    def targets(
        self, config: LoraConfig, tensors: Mapping[str, TensorLocation]
    ) -> dict[str, LoraTarget]:
        """Checks an adapter's tensors against the model, and groups them by module.

        Only shapes are compared, since the base model that a config names is often a path or null.
        """
        options, targets = _ModuleOptions(config), {}
        for module, fields in _by_module(tensors).items():
            if not options.applies_to(module):
                fields = {name: fields[name] for name in ("bias", "weight") if name in fields}
            if not fields or module_key(module) in self._unused:
                continue
            if (key := module_key(module)) in targets:
                _mismatch(f"The adapter changes {key} in more than one stack of layers")
            targets[key] = self._target(module, fields, options)
        if not any(target.a for target in targets.values()):
            _damaged("The adapter has no LoRA weights for its target_modules")
        return targets

    def _target(
        self, module: str, fields: dict[str, TensorLocation], options: _ModuleOptions
    ) -> LoraTarget:
        key, target = module_key(module), LoraTarget(**fields)  # type: ignore[arg-type]
        if ".experts" in module:
            unsupported(f"changes routed experts ({module})")
        if key in self._merge_only:
            raise Fault(
                "adapter-unsupported",
                f"The adapter changes {module}, which works only when merged into the weights",
                "serve it with --adapter-id and --merge-adapter-weights",
            )
        if key not in self._shapes and not target.a:
            unsupported(f"trains {module}, apart from the linear layers")
        if key not in self._shapes or (key == self._embedding and target.a):
            _mismatch(f"The adapter changes {module}, which is no linear layer of this model")
        if target.weight and key not in (self.head, self._embedding):
            unsupported(f"replaces the weights of {module}")
        outputs, inputs = self._shapes[key]
        shapes: dict[str, tuple[int, ...]] = {"bias": (outputs,), "weight": (outputs, inputs)}
        if fields.keys() - shapes.keys():
            if not (target.a and target.b) or bool(target.magnitude) != options.config.use_dora:
                _damaged(f"The adapter's tensors for {module} do not match its config")
            rank = options.rank(module)
            if rank > self._max_rank:
                raise Fault(
                    "adapter-too-large",
                    f"The adapter's rank, {rank}, is above the limit of {self._max_rank}",
                    "use a lower rank, or raise --max-adapter-rank",
                )
            shapes |= {"a": (rank, inputs), "b": (outputs, rank)}
            shapes |= {"b_bias": (outputs,), "magnitude": (outputs,)}
            target.scale = options.scale(module, rank)
        for name, info in fields.items():
            if info.shape != shapes[name]:
                _mismatch(
                    f"The adapter has a tensor of {list(info.shape)} for {module}, "
                    f"where this model and its config need {list(shapes[name])}"
                )
        return target


def _by_module(tensors: Mapping[str, TensorLocation]) -> dict[str, dict[str, TensorLocation]]:
    modules: dict[str, dict[str, TensorLocation]] = {}
    for name, info in tensors.items():
        if TOWERS.search(name):
            continue
        # Some trainers leave the adapter's name in.
        match = len(name) < 300 and _TENSOR.fullmatch(name.replace(".default.", "."))
        if not match or match[2] not in _FIELDS:
            unsupported(f"has the tensor {name:.300}")
        if info.dtype not in ("float32", "float16", "bfloat16"):
            unsupported(f"stores {name} as {info.dtype}")
        modules.setdefault(match[1], {})[_FIELDS[match[2]]] = info
    return modules
