"""The CLIP and SigLIP towers, and the projectors of Idefics 3, Gemma 3 and PaliGemma."""

import math
from dataclasses import replace

from tgi_py.specs.families.common import MAX_SIZE
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind, Parameter
from tgi_py.specs.vision.common import Upload, read_activation, read_attention
from tgi_py.specs.vision.spec import (
    PatchEmbedding,
    Projector,
    SpanAttention,
    VisionSpec,
    VisionTransformer,
)
from tgi_py.specs.vision.stages import Concatenate, Convolution, Dense, Norm, Pool, Stage


def siglip(upload: Upload, **defaults: object) -> VisionSpec:
    """A SigLIP tower whose projector is, so far, only its final norm."""
    config = upload.tower.with_defaults(**defaults)
    tower = upload.prefix("embeddings.patch_embedding.", "vision_tower.")
    hidden, eps = config.integer("hidden_size", 768), config.number("layer_norm_eps", 1e-6)
    size = config.integer("image_size", 224)
    patch = config.integer("patch_size", 16, maximum=min(size, MAX_SIZE))
    patches, depth = (size // patch) ** 2, config.integer("num_hidden_layers", 12, maximum=MAX_SIZE)
    attention = read_attention(config, hidden, "num_attention_heads", 12)
    kernel = Convolution(f"{tower}embeddings.patch_embedding", (hidden, 3, patch, patch), True)
    final_norm = Norm(f"{tower}post_layernorm", NormKind.LAYER, hidden, eps)
    return VisionSpec(
        family="",
        image_token_id=0,
        text_hidden=upload.text.hidden,
        patch=patch,
        image_size=size,
        max_patches=patches,
        hidden=hidden,
        embedding=PatchEmbedding(
            stages=(kernel,),
            positions=Parameter(f"{tower}embeddings.position_embedding.weight", (patches, hidden)),
        ),
        transformer=VisionTransformer(
            layers=f"{tower}encoder.layers",
            depth=depth,
            attention=attention.replace(out="self_attn.out_proj", qkv_bias=True, out_bias=True),
            mlp=Mlp(
                width=config.integer("intermediate_size", 3072),
                activation=read_activation(config, "gelu_pytorch_tanh"),
                gated=False,
                bias=True,
                up=("mlp.fc1",),
                down="mlp.fc2",
            ),
            norm=NormKind.LAYER,
            eps=eps,
            norms=("layer_norm1", "layer_norm2"),
        ),
        projectors=(Projector((depth,), (final_norm,)),),
    )


def clip(upload: Upload) -> VisionSpec:
    """SigLIP with a class token, a norm before the layers, and no bias in its convolution."""
    base = siglip(upload, patch_size=32, hidden_act="quick_gelu", layer_norm_eps=1e-5)
    tower = upload.prefix("embeddings.patch_embedding.", "vision_tower.")
    assert base.embedding.positions and base.transformer
    shape = base.hidden, 3, base.patch, base.patch
    norm = Norm(f"{tower}pre_layrnorm", NormKind.LAYER, base.hidden, base.transformer.eps)  # sic
    embedding = PatchEmbedding(
        stages=(Convolution(f"{tower}embeddings.patch_embedding", shape, False),),
        class_token=f"{tower}embeddings.class_embedding",
        positions=replace(base.embedding.positions, shape=(base.max_patches + 1, base.hidden)),
        after_positions=(norm,),
    )
    return replace(base, embedding=embedding)


def idefics3(upload: Upload) -> VisionSpec:
    base = siglip(upload, hidden_size=1152, num_attention_heads=16, patch_size=32)
    merge = upload.config.integer("scale_factor", 2)
    if math.isqrt(base.max_patches) % merge:
        raise upload.config.bad("scale_factor", "a divisor of the patches on a tile's side")
    module = upload.module("connector.modality_projection.proj")
    stages = Concatenate(merge**2), Dense(module, base.hidden * merge**2, base.text_hidden)
    return replace(
        _with_stages(base, *stages),
        family="idefics3",
        image_token_id=upload.image_token_id(128257),
        merge=merge,
    )


def gemma3(upload: Upload) -> VisionSpec:
    base = siglip(upload)
    assert base.transformer
    tokens, side = upload.config.integer("mm_tokens_per_image", 256), math.isqrt(base.max_patches)
    merge = side // math.isqrt(tokens)
    if tokens * merge**2 != base.max_patches:
        raise upload.config.bad("mm_tokens_per_image", "a square that divides the patches")
    module, eps = upload.module("multi_modal_projector."), base.transformer.eps
    stages = (
        Pool(merge**2),
        Norm(f"{module}mm_soft_emb_norm", NormKind.RMS_PLUS_ONE, base.hidden, eps),
        Dense(f"{module}mm_input_projection_weight", base.hidden, base.text_hidden, bare=True),
    )
    return replace(
        _with_stages(base, *stages),
        family="gemma3",
        image_token_id=upload.image_token_id(262144),
        merge=merge,
        span_attention=SpanAttention.IMAGE,
    )


def paligemma(upload: Upload) -> VisionSpec:
    base = siglip(upload)
    module = upload.module("multi_modal_projector.linear")
    return replace(
        _with_stages(base, Dense(module, base.hidden, base.text_hidden, bias=True)),
        family="paligemma",
        image_token_id=upload.image_token_id(256000),
        span_attention=SpanAttention.PROMPT,
        first_position=1,
    )


def _with_stages(spec: VisionSpec, *stages: Stage) -> VisionSpec:
    (projector,) = spec.projectors
    return replace(spec, projectors=(replace(projector, stages=projector.stages + stages),))
