"""BERT and its kin: encoders, and the heads that transformers gives them as classifiers."""

from collections.abc import Callable
from dataclasses import replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.config import Config
from tgi_py.specs.families.common import ACTIVATIONS, Bias, read_shape, with_bias, with_windows
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.bidirectional import BidirectionalAttention, BucketedBias
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind, NormSource
from tgi_py.specs.pooling import Dense, Pooling, Task, TaskKind
from tgi_py.specs.positions import read_rope
from tgi_py.specs.spec import DecoderSpec, Names, Wiring

_BERT_NAMES = Names(
    prefix="",
    embedding="embeddings.word_embeddings",
    embedding_norm="embeddings.LayerNorm",
    positions="embeddings.position_embeddings",
    final_norm=None,
    layers="encoder.layer",
    input_norm="attention.output.LayerNorm",
    mlp_norm="output.LayerNorm",
)


def as_encoder(spec: DecoderSpec, radius: int | None = None) -> DecoderSpec:
    """Makes every layer attend both ways. One that had a window sees `radius` on each side."""

    def both_ways(_: int, causal: Attention) -> BidirectionalAttention:
        return BidirectionalAttention.of(causal, radius=radius if causal.window else None)

    task = Task(kind=TaskKind.EMBED, generates=False, pooling=Pooling.MEAN, dimensions=spec.hidden)
    return replace(spec.map(Attention, both_ways), task=task, tied=False)


def with_causality(spec: DecoderSpec, config: Config) -> DecoderSpec:
    """A decoder's spec, as an encoder if its config says so, as EmbeddingGemma's does."""
    config, key = config.text_model(), "use_bidirectional_attention"
    if config.values.get(key) not in (None, False, "vision"):  # which concerns only images
        if config.values.get("model_type") != "gemma3_text":
            config.refuse(key)
        return as_encoder(spec, (config.optional_integer("sliding_window") or 4096) // 2)
    if config.flag("is_causal", True):
        return spec
    if not all(_is_plain(layer.mixer) for layer in spec.layers):
        raise config.bad("is_causal", "true: these layers cannot attend both ways here")
    return as_encoder(spec)


def _is_plain(mixer: object) -> bool:
    if not isinstance(mixer, Attention) or mixer.kv_source is not None:
        return False
    traits = mixer.window, mixer.sinks, mixer.slopes, mixer.clip, mixer.query_scaling
    return not (any(traits) or mixer.output_gate)


def _post_norm(config: Config, activation_key: str = "hidden_act") -> DecoderSpec:
    config.choice("position_embedding_type", {"absolute": None}, "absolute")
    config = config.with_defaults(max_position_embeddings=512)
    base = read_shape(
        config, eps=("layer_norm_eps", 1e-12), activation=(activation_key, "gelu"), grouped=False
    )
    qkv = tuple(f"attention.self.{name}" for name in ("query", "key", "value"))
    base = base.update(Attention, qkv=qkv, out="attention.output.dense")
    base = base.update(Mlp, gated=False, up=("intermediate.dense",), down="output.dense")
    base = replace(base, names=_BERT_NAMES, norm=NormKind.LAYER, wiring=Wiring.POST_NORM)
    return as_encoder(with_bias(base, Bias.BODY))


def _positions_after(spec: DecoderSpec, config: Config, pad_token: int) -> DecoderSpec:
    """As in fairseq, the pad token's id is also its position, and the others count on from it."""
    if spec.max_length <= pad_token + 1:
        raise config.bad("max_position_embeddings", f"more than {pad_token + 1}")
    return replace(spec, pad_position=pad_token, max_length=spec.max_length - pad_token - 1)


def bert(config: Config) -> DecoderSpec:
    base = _post_norm(config)
    return replace(
        base,
        names=replace(base.names, token_types="embeddings.token_type_embeddings"),
        task=replace(base.task, token_types=config.integer("type_vocab_size", 2)),
    )


def roberta(config: Config) -> DecoderSpec:
    """RoBERTa, XLM-RoBERTa and CamemBERT."""
    return _positions_after(bert(config), config, config.integer("pad_token_id", 1, minimum=0))


def distilbert(config: Config) -> DecoderSpec:
    sizes = {
        "hidden_size": config.integer("dim"),
        "intermediate_size": config.integer("hidden_dim"),
        "layer_norm_eps": 1e-12,
    }
    base = _post_norm(config.with_values(**sizes), "activation")
    qkv = tuple(f"attention.{name}_lin" for name in "qkv")
    base = base.update(Attention, qkv=qkv, out="attention.out_lin")
    names = replace(
        base.names,
        layers="transformer.layer",
        input_norm="sa_layer_norm",
        mlp_norm="output_layer_norm",
    )
    return replace(base.update(Mlp, up=("ffn.lin1",), down="ffn.lin2"), names=names)


def mpnet(config: Config) -> DecoderSpec:
    # transformers uses 32 buckets, whatever the table's size.
    config.integer("relative_attention_num_buckets", 32, minimum=32, maximum=32)
    base = _positions_after(_post_norm(config), config, 1).update(
        Attention,
        qkv=tuple(f"attention.attn.{name}" for name in "qkv"),
        out="attention.attn.o",
        bucketed_bias=BucketedBias("encoder.relative_attention_bias.weight"),
    )
    return replace(base, names=replace(base.names, input_norm="attention.LayerNorm"))


def modernbert(config: Config) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=8192)
    base = read_shape(
        config, eps=("norm_eps", 1e-5), activation=("hidden_activation", "gelu"), grouped=False
    )
    period, width = (
        config.integer("global_attn_every_n_layers", 3),
        config.integer("local_attention", 128),
    )
    base = with_windows(base, config.with_values(sliding_window=width), lambda i: i % period > 0)
    size, global_theta = base.first(Attention).head_size, config.number("global_rope_theta", 1.6e5)
    # A null for the local layers means that they share the global layers' theta.
    local_theta = config.with_defaults(local_rope_theta=1e4).number(
        "local_rope_theta", global_theta
    )
    full, local = (
        read_rope(config.with_values(rope_theta=theta), size, f"{kind}_attention")
        for theta, kind in ((global_theta, "full"), (local_theta, "sliding"))
    )
    ropes = [local if each.window else full for each in base.every(Attention)]
    base = base.by_layer(Attention, rope=ropes).update(Attention, qkv=("attn.Wqkv",), out="attn.Wo")
    base = base.update(Mlp, up=("mlp.Wi",), down="mlp.Wo")
    bias = Bias.ATTENTION.when(config.flag("attention_bias")) | Bias.MLP.when(
        config.flag("mlp_bias")
    )
    names = Names(
        embedding="embeddings.tok_embeddings",
        embedding_norm="embeddings.norm",
        final_norm="final_norm",
        input_norm="attn_norm",
        mlp_norm="mlp_norm",
    )
    norm = NormKind.LAYER if config.flag("norm_bias") else NormKind.LAYER_UNBIASED
    base = replace(with_bias(base, bias), names=names, norm=norm, normed_input=True)
    return as_encoder(base, width // 2)


# By `model_type`.
ENCODERS: dict[str, Callable[[Config], DecoderSpec]] = {
    "bert": bert,
    "distilbert": distilbert,
    "roberta": roberta,
    "xlm-roberta": roberta,
    "camembert": roberta,
    "mpnet": mpnet,
    "modernbert": modernbert,
}


def classifier_head(
    spec: DecoderSpec, config: Config, per_token: bool
) -> tuple[Pooling, tuple[Dense, ...], str]:
    """An encoder's pooling, the layers before its classifier, and the classifier's module."""
    hidden = spec.hidden
    if spec.family == "modernbert":
        activation = config.choice("classifier_activation", ACTIVATIONS, "gelu")
        norm = NormSource("head.norm", spec.norm, (hidden,), spec.eps)
        dense = Dense("head.dense", hidden, config.flag("classifier_bias"), activation, norm)
        poolings = {"cls": Pooling.CLS, "mean": Pooling.MEAN}
        return config.choice("classifier_pooling", poolings, "cls"), (dense,), "classifier"
    if per_token:
        return Pooling.CLS, (), "classifier"
    module, activation, classifier = {
        "bert": ("{}pooler.dense", Activation.TANH, "classifier"),
        "distilbert": ("pre_classifier", Activation.RELU, "classifier"),
    }.get(spec.family, ("classifier.dense", Activation.TANH, "classifier.out_proj"))
    return Pooling.CLS, (Dense(module, hidden, activation=activation),), classifier
