"""The weights of a vision tower, which rank 0 holds whole, and the memory that it works in."""

from collections.abc import Iterator
from dataclasses import replace

from tgi_py.specs.layers.bidirectional import ROWS, BidirectionalAttention
from tgi_py.specs.layout import StackLayout, stack_layout
from tgi_py.specs.pieces import Parameter, Piece, pieces
from tgi_py.specs.positions import Rope
from tgi_py.specs.projection import Projection
from tgi_py.specs.spec import LayerSpec, Names, StackSpec, Wiring
from tgi_py.specs.tensor_parallel import TensorParallelSplit
from tgi_py.specs.vision.spec import AxialRope, VisionSpec
from tgi_py.specs.vision.stages import Stage

WINDOWS = "windows"  # names the segments of the layers that attend within windows


def max_slice_patches(on_gpu: bool) -> int:
    """The most patches that pass through a layer at once."""
    return 8192 if on_gpu else 1024


def tower_stack(spec: VisionSpec) -> tuple[StackSpec, StackLayout] | None:
    """The tower's layers in the terms of the stack that every model shares, if it has any."""
    if (tower := spec.transformer) is None:
        return None
    rope = Rope(tower.theta, (1.0,) * (tower.attention.head_size // 2), 0) if tower.rope else None
    attention = BidirectionalAttention.of(
        tower.attention, rope=rope, rope_axes=2 if tower.rope is AxialRope.SPLIT_HEAD else 1
    )
    segments = (
        WINDOWS if tower.window and i not in tower.full_layers else ROWS for i in range(tower.depth)
    )
    stack = StackSpec(
        hidden=spec.hidden,
        layers=tuple(LayerSpec(attention.replace(segments=name), tower.mlp) for name in segments),
        eps=tower.eps,
        names=Names(
            prefix="",
            layers=tower.layers,
            final_norm=None,
            input_norm=tower.norms[0],
            mlp_norm=tower.norms[1],
            output_norms=tower.output_norms,
        ),
        norm=tower.norm,
        wiring=Wiring.SANDWICH if tower.output_norms else Wiring.SEQUENTIAL,
    )
    return stack, stack_layout(stack, TensorParallelSplit(0, 1, 1))


def tower_pieces(spec: VisionSpec) -> Iterator[Piece]:
    """All that the tower reads from a checkpoint."""
    embedding = spec.embedding
    for stage in all_stages(spec):
        yield from stage.weights
    if embedding.positions:
        yield embedding.positions
    if embedding.class_token:
        yield Parameter(embedding.class_token, (spec.hidden,))
    if spec.newline:
        yield Parameter(spec.newline, (spec.text_hidden,))
    if spec.transformer and (stack := tower_stack(spec)):
        for piece in pieces(stack[1]):
            is_clipped = spec.transformer.clipped and isinstance(piece, Projection)
            yield from pieces(clipped_modules(piece) if is_clipped else piece)  # type: ignore[arg-type]


def all_stages(spec: VisionSpec) -> Iterator[Stage]:
    yield from (*spec.embedding.stages, *spec.embedding.after_positions)
    for projector in spec.projectors:
        yield from projector.stages


def clipped_modules(fused: Projection) -> tuple[tuple[Projection, tuple[Parameter, ...]], ...]:
    """Each module by itself, with the bounds to which it clamps its input and its output."""
    bounds = "input_min", "input_max", "output_min", "output_max"
    return tuple(
        (
            replace(fused, parts=(part,)),
            tuple(Parameter(part.module.removesuffix("linear") + name, ()) for name in bounds),
        )
        for part in fused.parts
    )


def working_bytes(spec: VisionSpec, value_bytes: int, on_gpu: bool) -> int:
    """The activations, each of `value_bytes`, that encoding the largest image holds at once."""
    # For each patch of a tile: the residual stream, its norm, and the features kept for later.
    kept = sum(len(each.depths) for each in spec.projectors if len(each.depths) > 1)
    tile, in_slice = (2 + kept) * spec.hidden, 2 * 3 * spec.patch**2 + 8 * spec.hidden
    if tower := spec.transformer:
        attention = tower.attention
        tile += (attention.heads + 2 * attention.kv_heads + 2) * attention.head_size  # and angles
        in_slice += 3 * tower.mlp.width
    is_reordered = spec.newline or spec.drop_first or (tower and tower.window)
    tile += spec.width * (2 if is_reordered else 1) // spec.merge**2
    slice_patches = max_slice_patches(on_gpu)
    patches = max(spec.max_patches + 1, slice_patches)
    return value_bytes * (patches * tile + slice_patches * in_slice)
