"""Gives a text model's spec its vision tower, if the checkpoint has all that the tower needs."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tgi_py.errors import Fault
from tgi_py.specs.layers.attention import Attention
from tgi_py.specs.pieces import projections
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import Shapes, abbreviate, compare_shapes, tensors_of
from tgi_py.specs.vision.layout import tower_pieces
from tgi_py.specs.vision.processor import PROCESSOR_FILES, image_processor_config
from tgi_py.specs.vision.registry import has_tower, read_vision
from tgi_py.specs.vision.spec import SpanAttention, VisionSpec

log = logging.getLogger(__name__)

_SAME_UPLOAD = "take config.json and all the weight files from the same upload"


def with_vision(
    text: DecoderSpec, config: Mapping[str, Any], files: Mapping[str, bytes], shapes: Shapes
) -> DecoderSpec:
    """The spec with its `vision`. If the tower cannot run, it logs why and leaves that None."""
    if "mm_vision_tower" in config and not has_tower(config, text):
        log.warning(
            "Only text is served. This is LLaVA's own format, whose vision tower is another model. "
            "To take images, serve an upload in transformers' format, as llava-hf's are"
        )
    if not has_tower(config, text):
        return text
    try:
        vision = match_tower(text, config, files, shapes)
    except Fault as fault:
        log.warning("Only text is served. %s. To take images, %s", fault.problem, fault.remedy)
        return text

    def with_span_attention(_: int, layer: Attention) -> Attention:
        if vision.span_attention is SpanAttention.IMAGE_IN_WINDOWS:
            return layer.replace(sees_ahead=layer.window is not None)
        return layer.replace(sees_ahead=vision.span_attention is not SpanAttention.CAUSAL)

    return replace(text.map(Attention, with_span_attention), vision=vision)


def match_tower(
    text: DecoderSpec, config: Mapping[str, Any], files: Mapping[str, bytes], shapes: Shapes
) -> VisionSpec:
    """Raises `Fault` if the processor's config or a tensor is missing or does not fit."""
    if not (processor := image_processor_config(files)):
        raise Fault(
            "no-image-processor",
            f"The model has no image processor's config, in {' or '.join(PROCESSOR_FILES)}",
            "copy those files from the original upload, or download the model again",
        )
    spec = read_vision(config, processor, text, shapes)
    pieces = list(tower_pieces(spec))
    expected = {name: shape for each in pieces for name, shape in tensors_of(each, text, shapes)}
    missing, misshapen = compare_shapes(expected, shapes)
    if missing:
        problem = f"The checkpoint lacks tensors of the vision tower: {abbreviate(missing)}"
        raise Fault("missing-tensors", problem, _SAME_UPLOAD)
    if misshapen:
        problem = f"The vision tower's weights do not fit config.json: {abbreviate(misshapen)}"
        raise Fault("tensor-shape", problem, _SAME_UPLOAD)
    # A tower is small and sensitive to rounding, so --quantize leaves it as it is stored.
    is_quantized = text.scheme and any(
        text.scheme.tensors(part, matrix.inputs, shapes)
        for piece in pieces
        for matrix in projections(piece)
        for part in matrix.parts
    )
    return replace(spec, scheme=text.scheme) if is_quantized else spec
