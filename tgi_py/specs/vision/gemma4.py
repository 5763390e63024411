"""Gemma 4's tower, and the towerless embedder of its unified form."""

from tgi_py.specs.families.common import MAX_SIZE, read_kv_heads
from tgi_py.specs.families.llama_like import QK_NORMS, SANDWICH_NAMES
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind, Parameter
from tgi_py.specs.vision.common import Upload, read_activation, read_theta
from tgi_py.specs.vision.spec import (
    AxialRope,
    PatchEmbedding,
    PositionTable,
    Projector,
    SpanAttention,
    VisionSpec,
    VisionTransformer,
)
from tgi_py.specs.vision.stages import Dense, Norm, Pool, PoolAndStandardize, Stage

_IMAGE_TOKEN_ID = 258880
_LAYER_NORM_EPS = 1e-5


def gemma4(upload: Upload) -> VisionSpec:
    config, tower = upload.tower, upload.prefix("patch_embedder.", "model.vision_tower.")
    hidden = config.integer("hidden_size", 768)
    patch = config.integer("patch_size", 16, maximum=MAX_SIZE)
    merge = config.integer("pooling_kernel_size", 3, maximum=MAX_SIZE)
    table = 2, config.integer("position_embedding_size", 10240), hidden
    transformer = _transformer(upload, f"{tower}encoder.layers")
    # The pooled states are multiplied by sqrt(hidden). The RMS norm that follows undoes that, but
    # for its eps, so the norm takes a smaller eps instead.
    pool: Stage = Pool(merge**2)
    eps = transformer.eps / hidden
    if config.flag("standardize"):
        tensors = f"{tower}std_bias", f"{tower}std_scale"
        pool, eps = PoolAndStandardize(merge**2, hidden**0.5, *tensors, hidden), transformer.eps
    return VisionSpec(
        family="gemma4",
        image_token_id=upload.image_token_id(_IMAGE_TOKEN_ID),
        text_hidden=upload.text.hidden,
        patch=patch,
        merge=merge,
        max_patches=upload.processor.integer("max_soft_tokens", 280) * merge**2,
        hidden=hidden,
        embedding=PatchEmbedding(
            stages=(Dense(f"{tower}patch_embedder.input_proj", 3 * patch**2, hidden),),
            positions=Parameter(f"{tower}patch_embedder.position_embedding_table", table),
            table=PositionTable.AXES_FIRST,
        ),
        transformer=transformer,
        projectors=(Projector((transformer.depth,), (pool, *_projection(upload, hidden, eps))),),
        span_attention=_span_attention(upload),
        per_layer_token_id=upload.config.text_model().integer("pad_token_id", 0, minimum=0),
    )


def gemma4_unified(upload: Upload) -> VisionSpec:
    """It embeds a whole block of pixels at once, so here the block is the patch."""
    config, module = upload.tower, upload.prefix("patch_dense.", "model.vision_embedder.")
    hidden, eps = config.integer("mm_embed_dim", 3840), config.number("rms_norm_eps", 1e-6)
    patch = config.integer("patch_size", 16) * config.integer("pooling_kernel_size", 3)
    table = config.integer("mm_posemb_size", 1120), 2, hidden
    stages = (
        Norm(f"{module}patch_ln1", NormKind.LAYER, 3 * patch**2, _LAYER_NORM_EPS),
        Dense(f"{module}patch_dense", 3 * patch**2, hidden, bias=True),
        Norm(f"{module}patch_ln2", NormKind.LAYER, hidden, _LAYER_NORM_EPS),
    )
    return VisionSpec(
        family="gemma4_unified",
        image_token_id=upload.image_token_id(_IMAGE_TOKEN_ID),
        text_hidden=upload.text.hidden,
        patch=patch,
        max_patches=upload.processor.integer("max_soft_tokens", 280),
        hidden=hidden,
        embedding=PatchEmbedding(
            stages=stages,
            positions=Parameter(f"{module}pos_embedding", table),
            table=PositionTable.AXES_SECOND,
            after_positions=(Norm(f"{module}pos_norm", NormKind.LAYER, hidden, _LAYER_NORM_EPS),),
        ),
        transformer=None,
        projectors=(Projector((0,), _projection(upload, hidden, eps)),),
        span_attention=_span_attention(upload),
    )


def _transformer(upload: Upload, layers: str) -> VisionTransformer:
    config = upload.tower.with_defaults(num_key_value_heads=12)
    heads = config.integer("num_attention_heads", 12, maximum=MAX_SIZE)
    if (head_size := config.integer("head_dim", 64, maximum=MAX_SIZE)) % 4:
        raise config.bad("head_dim", "a multiple of 4")
    return VisionTransformer(
        layers=layers,
        depth=config.integer("num_hidden_layers", 16, maximum=MAX_SIZE),
        attention=Attention(
            heads=heads,
            kv_heads=read_kv_heads(config, "num_key_value_heads", heads),
            head_size=head_size,
            scale=1.0,
            qkv=tuple(f"self_attn.{name}_proj.linear" for name in "qkv"),
            out="self_attn.o_proj.linear",
            qk_norms=QK_NORMS,
            bare_v_norm=True,
        ),
        mlp=Mlp(
            width=config.integer("intermediate_size", 3072),
            activation=read_activation(config, "gelu_pytorch_tanh", "hidden_activation"),
            up=("mlp.gate_proj.linear", "mlp.up_proj.linear"),
            down="mlp.down_proj.linear",
        ),
        norm=NormKind.RMS,
        eps=config.number("rms_norm_eps", 1e-6),
        norms=(SANDWICH_NAMES.input_norm, SANDWICH_NAMES.mlp_norm),
        output_norms=SANDWICH_NAMES.output_norms,
        rope=AxialRope.SPLIT_HEAD,
        theta=read_theta(config, 100.0),
        clipped=config.flag("use_clipped_linears"),
    )


def _projection(upload: Upload, hidden: int, eps: float) -> tuple[Stage, ...]:
    module = upload.module("embed_vision.")
    if any(name.startswith(f"{module}multimodal_embedder.") for name in upload.tensors):
        module += "multimodal_embedder."  # as transformers names it in memory
    return (
        Norm(None, NormKind.RMS, hidden, eps),
        Dense(f"{module}embedding_projection", hidden, upload.text.hidden),
    )


def _span_attention(upload: Upload) -> SpanAttention:
    sees_ahead = upload.config.text_model().values.get("use_bidirectional_attention") == "vision"
    return SpanAttention.IMAGE_IN_WINDOWS if sees_ahead else SpanAttention.CAUSAL
