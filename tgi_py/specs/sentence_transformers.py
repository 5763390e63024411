"""Reads what sentence-transformers saves beside a model: its modules, prompts and length."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, NoReturn, TypeVar

import msgspec
from msgspec import Struct

from tgi_py.errors import Fault
from tgi_py.specs.activation import Activation
from tgi_py.specs.pieces import NormKind, NormSource
from tgi_py.specs.pooling import Dense, PoolerSpec, Pooling, Task, TaskKind
from tgi_py.specs.spec import DecoderSpec

T = TypeVar("T")
Positive = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# The first that is there counts. Early releases named the file after the model's family.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "xlm-roberta")
)

_MAX_MODULES = 32
_POOLINGS = {
    "cls": Pooling.CLS,
    "mean": Pooling.MEAN,
    "max": Pooling.MAX,
    "lasttoken": Pooling.LAST_TOKEN,
}
_ACTIVATIONS = {
    "Identity": None,
    "Tanh": Activation.TANH,
    "GELU": Activation.GELU,
    "ReLU": Activation.RELU,
    "SiLU": Activation.SILU,
}


class Module(Struct, frozen=True):
    """An entry of modules.json."""

    path: str = ""
    type: str = ""

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] or self.path.partition("_")[2] or "Transformer"

    @property
    def config(self) -> str | None:
        """The name of the file that it cannot be built without."""
        has_config = self.kind in ("Pooling", "Dense", "LayerNorm", "LogitScore")
        return f"{self.path}/config.json" if has_config else None

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")


class _ModelConfig(Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None


class _TransformerConfig(Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _PoolingConfig(Struct):
    pooling_mode: str | list[str] = []
    include_prompt: bool = True


class _DenseConfig(Struct):
    out_features: Positive
    bias: bool = True
    activation_function: str = "Tanh"
    module_input_name: str = "sentence_embedding"
    use_residual: bool = False


class _LogitScoreConfig(Struct):
    true_token_id: int
    false_token_id: int | None = None


def read_modules(files: Mapping[str, bytes]) -> list[Module]:
    """The entries of modules.json, or none if there is no such file. Raises `Fault`."""
    modules = _decode(files, MODULES, list[Module]) if MODULES in files else []
    if len(modules) > _MAX_MODULES:
        _unsupported(f"has more than {_MAX_MODULES} modules")
    return modules


def with_input_options(task: Task, files: Mapping[str, bytes]) -> Task:
    """Adds how a text is prepared: its prompts, its case and its length."""
    model = _decode(files, MODEL_CONFIG, _ModelConfig)
    name = next((name for name in TRANSFORMER_CONFIGS if name in files), TRANSFORMER_CONFIGS[0])
    transformer = _decode(files, name, _TransformerConfig)
    if model.default_prompt_name not in (None, *model.prompts):
        _invalid(MODEL_CONFIG, "`default_prompt_name` is none of its `prompts`")
    as_chat = "message" in transformer.modality_config
    if as_chat and task.kind is TaskKind.EMBED:
        _unsupported("embeds a text as a chat")
    return replace(
        task,
        prompts={name: text or "" for name, text in model.prompts.items()},
        default_prompt_name=model.default_prompt_name,
        lower_case=transformer.do_lower_case,
        max_length=transformer.max_seq_length or task.max_length,
        pair_as_chat=as_chat,
    )


def with_modules(spec: DecoderSpec, files: Mapping[str, bytes]) -> DecoderSpec:
    """The spec with the modules that follow its transformer. Raises `Fault`."""
    first, *modules = (each for each in read_modules(files) if each.kind != "Dropout")
    if first.kind != "Transformer":
        _unsupported(f"begins with a {first.kind:.50} module")
    if [module.kind for module in modules] == ["LogitScore"]:
        return _with_logit_score(spec, _decode(files, modules[0].config, _LogitScoreConfig))
    if normalizes := modules[-1].kind == "Normalize":
        modules.pop()
    if not modules or modules[0].kind != "Pooling":
        _unsupported(f"has a {(modules or [first])[0].kind:.50} module with no Pooling before it")
    pooling, pools_prompt = _read_pooling(files, modules[0])
    layers = list(spec.pooler.layers)
    for module in modules[1:]:
        if module.kind == "Dense":
            layers.append(_read_dense(files, module))
        elif module.kind == "LayerNorm" and layers and not layers[-1].norm:
            norm = NormSource(f"{module.path}.norm", NormKind.LAYER, (layers[-1].outputs,), 1e-5)
            layers[-1] = replace(layers[-1], norm=norm)
        else:
            _unsupported(f"has a {module.kind:.50} module")
    scores = _decode(files, MODEL_CONFIG, _ModelConfig).model_type == "CrossEncoder"
    task = replace(
        spec.task,
        kind=TaskKind.CLASSIFY if scores else TaskKind.EMBED,
        pooling=pooling,
        dimensions=layers[-1].outputs if layers else spec.hidden,
        normalizes=normalizes,
        pools_prompt=pools_prompt,
    )
    return replace(spec, task=task, pooler=PoolerSpec(tuple(layers)))


def _with_logit_score(spec: DecoderSpec, config: _LogitScoreConfig) -> DecoderSpec:
    tokens = tuple(id for id in (config.true_token_id, config.false_token_id) if id is not None)
    if not all(0 <= token < spec.vocab_size for token in tokens):
        _invalid("The config of LogitScore", "a token id is outside the vocabulary")
    if not spec.task.generates:
        _unsupported("scores by the logits of an encoder")
    task = replace(spec.task, kind=TaskKind.CLASSIFY, pooling=Pooling.LAST_TOKEN, dimensions=1)
    return replace(spec, task=task, pooler=PoolerSpec(answer_tokens=tokens))


def _read_pooling(files: Mapping[str, bytes], module: Module) -> tuple[Pooling, bool]:
    config = _decode(files, module.config, _PoolingConfig)
    modes = [config.pooling_mode] if isinstance(config.pooling_mode, str) else config.pooling_mode
    modes = modes or [  # the older form: a flag for each mode
        key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token")
        for key, value in _decode(files, module.config, dict[str, Any]).items()
        if key.startswith("pooling_mode_") and value
    ]
    if len(modes) > 1 or not _POOLINGS.keys() >= set(modes):
        _unsupported(f"pools by {' and '.join(modes):.100}")
    return _POOLINGS[modes[0] if modes else "mean"], config.include_prompt


def _read_dense(files: Mapping[str, bytes], module: Module) -> Dense:
    config = _decode(files, module.config, _DenseConfig)
    activation = config.activation_function.rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        _unsupported(f"has a Dense module with the activation {activation:.50}")
    if config.use_residual or config.module_input_name != "sentence_embedding":
        _unsupported("has a Dense module with a residual, or for each token")
    return Dense(
        f"{module.path}.linear", config.out_features, config.bias, _ACTIVATIONS[activation]
    )


def _decode(files: Mapping[str, bytes], name: str | None, schema: type[T]) -> T:
    try:
        return msgspec.json.decode(files.get(name or "", b"{}"), type=schema)
    except msgspec.DecodeError as error:
        _invalid(str(name), str(error))


def _invalid(name: str, reason: str) -> NoReturn:
    raise Fault("bad-config", f"{name} is wrong: {reason}", "restore it from the model's upload")


def _unsupported(what: str) -> NoReturn:
    raise Fault(
        "unsupported-config",
        f"This sentence-transformers model {what}, which this server cannot compute",
        "serve one that pools by cls, mean, max or last token, then only Dense or Normalize",
    )
