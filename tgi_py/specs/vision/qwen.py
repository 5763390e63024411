"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5."""

import math
from dataclasses import replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.families.common import MAX_SIZE
from tgi_py.specs.layers.mlp import Mlp
from tgi_py.specs.pieces import NormKind, Parameter
from tgi_py.specs.vision.common import (
    Upload,
    read_activation,
    read_attention,
    read_theta,
    two_layer_mlp,
)
from tgi_py.specs.vision.spec import (
    AxialRope,
    MRope,
    PatchEmbedding,
    PositionTable,
    Projector,
    VisionSpec,
    VisionTransformer,
)
from tgi_py.specs.vision.stages import Concatenate, Convolution, Norm, Stage

_EPS = 1e-6
_QWEN3_DEFAULTS = {"depth": 27, "patch_size": 16}


def qwen2_vl(upload: Upload) -> VisionSpec:
    hidden = upload.tower.integer("embed_dim", 1280)
    width = int(hidden * upload.tower.number("mlp_ratio", 4, maximum=MAX_SIZE))
    mlp = Mlp(width=width, activation=read_activation(upload.tower, "quick_gelu"), gated=False)
    base = _tower(upload, hidden, mlp.replace(up=("mlp.fc1",), down="mlp.fc2"), NormKind.LAYER)
    return replace(base, family="qwen2_vl", mrope=_mrope(upload, (16, 24, 24), False))


def qwen2_5_vl(upload: Upload) -> VisionSpec:
    config = upload.tower.with_defaults(fullatt_block_indexes=[7, 15, 23, 31])
    mlp = Mlp(
        width=config.integer("intermediate_size", 3420), activation=read_activation(config, "silu")
    )
    base = _tower(upload, config.integer("hidden_size", 3584), mlp, NormKind.RMS)
    assert base.transformer
    block = base.patch * base.merge
    transformer = replace(
        base.transformer,
        window=config.integer("window_size", 112, minimum=block) // block,
        full_layers=tuple(sorted(config.indices("fullatt_block_indexes"))),
    )
    mrope = _mrope(upload, (16, 24, 24), False)
    return replace(base, family="qwen2_5_vl", transformer=transformer, mrope=mrope)


def qwen3_vl(upload: Upload) -> VisionSpec:
    base, key = _qwen3_tower(upload), "deepstack_visual_indexes"
    assert base.transformer
    config = upload.tower.with_defaults(**{key: [8, 16, 24]})
    # transformers collects the features in the layers' order, and finds each merger by its index.
    layers = sorted(config.indices(key) & set(range(base.transformer.depth)))
    module = _prefix(upload) + "deepstack_merger_list"
    deepstack = (
        Projector((layer + 1,), _qwen3_merger(base, f"{module}.{config.values[key].index(layer)}"))
        for layer in layers[: len(upload.text.layers)]
    )
    return replace(
        base,
        image_token_id=upload.image_token_id(151655),
        projectors=(*base.projectors, *deepstack),
        mrope=_mrope(upload, (24, 20, 20), True),
    )


def qwen3_5(upload: Upload) -> VisionSpec:
    return replace(
        _qwen3_tower(upload),
        image_token_id=upload.image_token_id(248056),
        mrope=_mrope(upload, (11, 11, 10), True),
    )


def _tower(upload: Upload, hidden: int, mlp: Mlp, norm: NormKind, **defaults: int) -> VisionSpec:
    config, tower = upload.tower.with_defaults(**defaults), _prefix(upload)
    depth = config.integer("depth", 32, maximum=MAX_SIZE)
    patch = config.integer("patch_size", 14, maximum=MAX_SIZE)
    merge = config.integer("spatial_merge_size", 2, maximum=MAX_SIZE)
    kernel = hidden, 3, config.integer("temporal_patch_size", 2), patch, patch
    attention = read_attention(config, hidden, "num_heads", 16)
    joined = hidden * merge**2
    modules = f"{tower}merger.mlp.0", f"{tower}merger.mlp.2"
    merger = (
        Norm(f"{tower}merger.ln_q", norm, hidden, _EPS),
        Concatenate(merge**2),
        *two_layer_mlp(modules, (joined, joined, upload.text.hidden), Activation.GELU, True),
    )
    max_pixels = upload.processor.section("size").integer("longest_edge", 28 * 28 * 1280)
    return VisionSpec(
        family="",
        image_token_id=upload.image_token_id(151655),
        text_hidden=upload.text.hidden,
        patch=patch,
        merge=merge,
        max_patches=upload.processor.integer("max_pixels", max_pixels) // patch**2,
        hidden=hidden,
        embedding=PatchEmbedding(stages=(Convolution(f"{tower}patch_embed.proj", kernel, False),)),
        transformer=VisionTransformer(
            layers=f"{tower}blocks",
            depth=depth,
            attention=attention.replace(
                qkv=("attn.qkv",), out="attn.proj", qkv_bias=True, out_bias=True
            ),
            mlp=mlp.replace(bias=True),
            norm=norm,
            eps=_EPS,
            norms=("norm1", "norm2"),
            rope=AxialRope.SAME_FREQUENCIES,
            theta=read_theta(config, 1e4),
        ),
        projectors=(Projector((depth,), merger),),
    )


def _qwen3_tower(upload: Upload) -> VisionSpec:
    config, tower = upload.tower, _prefix(upload)
    hidden = config.integer("hidden_size", 1152)
    mlp = Mlp(
        width=config.integer("intermediate_size", 4304),
        activation=read_activation(config, "gelu_pytorch_tanh"),
        gated=False,
        up=("mlp.linear_fc1",),
        down="mlp.linear_fc2",
    )
    base = _tower(upload, hidden, mlp, NormKind.LAYER, **_QWEN3_DEFAULTS)
    positions = config.integer("num_position_embeddings", 2304)
    if math.isqrt(positions) ** 2 != positions:
        raise config.bad("num_position_embeddings", "a square")
    (kernel,) = base.embedding.stages
    assert isinstance(kernel, Convolution)
    embedding = PatchEmbedding(
        stages=(Convolution(kernel.module, kernel.shape, bias=True),),
        positions=Parameter(f"{tower}pos_embed.weight", (positions, hidden)),
        table=PositionTable.RESIZED,
    )
    merger = _qwen3_merger(base, f"{tower}merger", norm_first=True)
    projector = replace(base.projectors[0], stages=merger)
    return replace(base, family="qwen3_vl", embedding=embedding, projectors=(projector,))


def _qwen3_merger(base: VisionSpec, module: str, norm_first: bool = False) -> tuple[Stage, ...]:
    join, joined = Concatenate(base.merge**2), base.hidden * base.merge**2
    norm = Norm(f"{module}.norm", NormKind.LAYER, base.hidden if norm_first else joined, _EPS)
    modules = f"{module}.linear_fc1", f"{module}.linear_fc2"
    mlp = two_layer_mlp(modules, (joined, joined, base.text_hidden), Activation.GELU, True)
    return (norm, join, *mlp) if norm_first else (join, norm, *mlp)


def _prefix(upload: Upload) -> str:
    return upload.prefix("patch_embed.proj.", "visual.")


def _mrope(upload: Upload, default: tuple[int, int, int], interleaved: bool) -> MRope:
    text = upload.config.text_model()
    options = text.section("rope_scaling")
    if not options.has("mrope_section"):
        options = text.section("rope_parameters").with_defaults(mrope_section=list(default))
    time, rows, columns = map(int, options.numbers("mrope_section", 3))
    pairs = max((rope.pairs for rope in upload.text.ropes), default=0)
    if not interleaved and time + rows + columns != pairs:
        raise options.bad("mrope_section", f"3 numbers whose sum is {pairs}")
    return MRope((time, rows, columns), interleaved)
