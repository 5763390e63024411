"""Reads a PEFT adapter's config and tensor names, and checks them against the model."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NoReturn

import msgspec
import regex

from tgi_py.errors import Fault
from tgi_py.protocol.lora_payload import LoraTarget, TensorLocation, module_key
from tgi_py.specs import DecoderSpec
from tgi_py.specs.layout import shard_layout
from tgi_py.specs.pieces import ExpertStack, HeadStack, pieces, projections
from tgi_py.specs.tensors import TOWERS, unused_modules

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


def _mismatch(problem: str) -> NoReturn:
    raise Fault("adapter-misfit", problem, "use it with the model that it was trained on")


def _damaged(problem: str) -> NoReturn:
    raise Fault("adapter-damaged", problem, "save it again with PEFT's save_pretrained()")


def read_config(raw: Any, *, quiet: bool = False) -> LoraConfig:
    """Parses adapter_config.json, and refuses any option of PEFT's that is set but not supported.

    Other keys get a warning, unless `quiet`.
    """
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
        self._max_rank = max_rank
        self._tables_from = spec.tables_from
        self._takes_images = spec.vision is not None
        self.head = module_key(spec.names.head)
        self._embedding = module_key(layout.embedding.parts[0].module)
        # An adapter may bring its own weights for these: a classifier, and the layers before it.
        self._replaceable = {module_key(layer.linear.parts[0].module) for layer in layout.pooler}
        self._shapes = {
            module_key(part.module): (part.outputs, projection.inputs)
            for piece in pieces(layout)
            if not isinstance(piece, ExpertStack)
            and piece not in (layout.positions, layout.token_types)
            for projection in projections(piece)
            for part in projection.parts
        }
        self._unused = set(map(module_key, unused_modules(spec)))
        self._skips_pooler = not spec.task.generates and not any(
            "pooler." in layer.module for layer in spec.pooler.layers
        )
        # Latent attention applies these head by head, which the LoRA kernels cannot follow.
        self._merge_only = {
            module_key(piece.projection.parts[0].module)
            for piece in pieces(layout)
            if isinstance(piece, HeadStack) and not merging
        }

    def check_identity(self, fingerprint: str) -> None:
        """Refuses any adapter but the one whose embedding and head the model was loaded with."""
        if self._tables_from not in (None, fingerprint):
            raise Fault(
                "adapter-unsupported",
                "The model runs with the embedding or LM head that its default adapter had at the "
                "start, so no other adapter fits it",
                "serve this one from another server, or restart with it as --adapter-id",
            )

    def targets(
        self, config: LoraConfig, tensors: Mapping[str, TensorLocation]
    ) -> dict[str, LoraTarget]:
        """Checks an adapter's tensors against the model, and groups them by module.

        Only shapes are compared, since the base model that a config names is often a path or null.
        """
        options, targets = _ModuleOptions(config), {}
        modules = _by_module(tensors)
        self._check_tables(config, modules)
        if self._takes_images and any(map(TOWERS.search, tensors)):
            log.warning(
                "The adapter's weights for the vision tower are not applied: images are encoded "
                "by the base model. If they were trained, merge the adapter with PEFT"
            )
        for module, fields in modules.items():
            if self._tables_from and module_key(module) in (self.head, self._embedding):
                fields = {k: v for k, v in fields.items() if k not in ("weight", "bias")}
            if not options.applies_to(module):
                fields = {name: fields[name] for name in ("bias", "weight") if name in fields}
            is_unused_pooler = self._skips_pooler and ".pooler." in f".{module}"
            if not fields or is_unused_pooler or module_key(module) in self._unused:
                continue
            if (key := module_key(module)) in targets:
                _mismatch(f"The adapter changes {key} in more than one stack of layers")
            targets[key] = self._target(module, fields, options)
        if not any(target.a for target in targets.values()):
            _damaged("The adapter has no LoRA weights for its target_modules")
        return targets

    def _check_tables(
        self, config: LoraConfig, modules: Mapping[str, Mapping[str, TensorLocation]]
    ) -> None:
        """Refuses an embedding or a head that the model would have had to be loaded with."""
        trained = set(map(module_key, config.modules_to_save))
        saved = {module_key(module): fields.get("weight") for module, fields in modules.items()}
        for key in filter(self._shapes.__contains__, (self._embedding, self.head)):
            weight = saved.get(key)
            if key in trained and weight is None and not config.ensure_weight_tying:
                _damaged(f"The adapter lists {key} in modules_to_save, and has no weights for it")
            rows, width = self._shapes[key]
            is_resized = weight and weight.shape[1:] == (width,) and weight.shape[0] != rows
            if not self._tables_from and (is_resized or (weight and key in trained)):
                raise Fault(
                    "adapter-unsupported",
                    f"The adapter has a {key} of its own "
                    f"({'another vocabulary size' if is_resized else 'modules_to_save'}), which "
                    "cannot share a batch with the base model's",
                    "start a server with it as --adapter-id"
                    if self.head in self._shapes
                    else "merge it into the model with PEFT's merge_and_unload(), and serve that",
                )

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
        is_classifier = CLASSIFIER.search(module)
        if is_classifier and target.weight and self._shapes.get(key) != target.weight.shape:
            raise Fault(
                "adapter-misfit",
                f"The adapter has a {module} of {list(target.weight.shape)}, and the model has "
                f"{list(self._shapes[key]) if key in self._shapes else 'none'}",
                "start a server with it as --adapter-id; that one takes other adapters with as "
                "many labels",
            )
        if key not in self._shapes and not target.a:
            unsupported(f"trains {module}, apart from the linear layers")
        if key not in self._shapes or (key == self._embedding and target.a):
            _mismatch(f"The adapter changes {module}, which is no linear layer of this model")
        if target.weight and key not in (self.head, self._embedding, *self._replaceable):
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


def _by_module(tensors: Mapping[str, TensorLocation]) -> dict[str, dict[str, TensorLocation]]:
    modules: dict[str, dict[str, TensorLocation]] = {}
    for (module, field), name in _fields(tensors).items():
        if tensors[name].dtype not in ("float32", "float16", "bfloat16"):
            unsupported(f"stores {name} as {tensors[name].dtype}")
        modules.setdefault(module, {})[field] = tensors[name]
    return modules
