"""LLaVA, LLaVA-NeXT and Mistral 3: an MLP on chosen layers of a CLIP, SigLIP or Pixtral tower."""

from dataclasses import replace

from tgi_py.specs.config import Config
from tgi_py.specs.families.common import MAX_SIZE
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind
from tgi_py.specs.vision.clip import clip, siglip
from tgi_py.specs.vision.common import (
    Upload,
    read_activation,
    read_attention,
    read_theta,
    two_layer_mlp,
)
from tgi_py.specs.vision.spec import (
    AxialRope,
    PatchEmbedding,
    Projector,
    VisionSpec,
    VisionTransformer,
)
from tgi_py.specs.vision.stages import Concatenate, Convolution, Dense, Norm, Stage

_DROPS_FIRST = {"default": True, "full": False}
_PIXTRAL_EPS = 1e-5


def pixtral(upload: Upload) -> VisionSpec:
    """Pixtral's tower, with no projector yet."""
    config, tower = upload.tower, upload.prefix("patch_conv.", "vision_tower.")
    hidden = config.integer("hidden_size", 1024)
    patch = config.integer("patch_size", 16, maximum=MAX_SIZE)
    longest = upload.processor.section("size").integer("longest_edge", 1024)
    qkv = tuple(f"attention.{name}_proj" for name in "qkv")
    attention = read_attention(config, hidden, "num_attention_heads", 16)
    mlp = Mlp(
        width=config.integer("intermediate_size", 4096), activation=read_activation(config, "gelu")
    )
    stages = (
        Convolution(f"{tower}patch_conv", (hidden, 3, patch, patch), False),
        Norm(f"{tower}ln_pre", NormKind.RMS, hidden, _PIXTRAL_EPS),
    )
    return VisionSpec(
        family="pixtral",
        image_token_id=0,
        text_hidden=upload.text.hidden,
        patch=patch,
        max_patches=(longest // patch + 2) ** 2,  # a side is rounded up to whole blocks
        hidden=hidden,
        embedding=PatchEmbedding(stages=stages),
        transformer=VisionTransformer(
            layers=f"{tower}transformer.layers",
            depth=config.integer("num_hidden_layers", 24, maximum=MAX_SIZE),
            attention=attention.replace(qkv=qkv, out="attention.o_proj"),
            mlp=mlp.under("feed_forward"),
            norm=NormKind.RMS,
            eps=_PIXTRAL_EPS,
            norms=("attention_norm", "ffn_norm"),
            rope=AxialRope.ALTERNATE_FREQUENCIES,
            theta=read_theta(config, 1e4),
        ),
        projectors=(),
    )


def llava(upload: Upload) -> VisionSpec:
    towers = {"clip_vision_model": clip, "siglip_vision_model": siglip, "pixtral": pixtral}
    base = upload.tower.choice("model_type", towers, "clip_vision_model")(upload)
    config = upload.config.with_defaults(vision_feature_layer=-2, multimodal_projector_bias=True)
    return replace(
        _with_mlp(base, upload, config),
        family=base.family or "llava",
        image_token_id=upload.image_token_id(32000),
        drop_first=config.choice("vision_feature_select_strategy", _DROPS_FIRST, "default"),
    )


def llava_next(upload: Upload) -> VisionSpec:
    base = llava(upload)
    if base.image_size is None or base.drop_first != bool(base.embedding.class_token):
        expected = '"default" for a CLIP tower, or "full" for a SigLIP one'
        raise upload.config.bad("vision_feature_select_strategy", expected)
    return replace(base, family="llava_next", newline=upload.module("image_newline"))


def mistral3(upload: Upload) -> VisionSpec:
    base, config = pixtral(upload), upload.config.with_defaults(vision_feature_layer=-1)
    hidden, merge = base.hidden, config.integer("spatial_merge_size", 2, maximum=MAX_SIZE)
    module = upload.module("multi_modal_projector.")
    merger = (
        Norm(f"{module}norm", NormKind.RMS, hidden, upload.text.eps),
        Concatenate(merge**2, by_channel=True),
        Dense(f"{module}patch_merger.merging_layer", hidden * merge**2, hidden),
    )
    spec = _with_mlp(base, upload, config, merger)
    if len(spec.projectors[0].depths) > 1:
        raise config.bad("vision_feature_layer", "one layer")
    return replace(spec, family="mistral3", image_token_id=upload.image_token_id(10), merge=merge)


def _with_mlp(
    base: VisionSpec, upload: Upload, config: Config, before: tuple[Stage, ...] = ()
) -> VisionSpec:
    assert base.transformer
    depths, width = _feature_depths(config, base.transformer.depth), base.text_hidden
    module = upload.module("multi_modal_projector.")
    mlp = two_layer_mlp(
        (f"{module}linear_1", f"{module}linear_2"),
        (base.hidden * len(depths), width, width),
        read_activation(config, "gelu", "projector_hidden_act"),
        config.flag("multimodal_projector_bias"),
    )
    return replace(
        base,
        transformer=replace(base.transformer, depth=max(depths)),
        projectors=(Projector(depths, before + mlp),),
    )


def _feature_depths(config: Config, depth: int) -> tuple[int, ...]:
    """`vision_feature_layer` indexes the hidden states, of which the first is the embedding."""
    value = config.values["vision_feature_layer"]
    indices = value if isinstance(value, list) and value else [value]
    if not all(type(index) is int and -depth <= index <= depth and index for index in indices):
        raise config.bad("vision_feature_layer", f"one or more of the tower's {depth} layers")
    return tuple(index % (depth + 1) for index in indices)
