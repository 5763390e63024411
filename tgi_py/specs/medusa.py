"""Medusa heads, in the two layouts that TGI reads."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tgi_py.errors import Fault
from tgi_py.specs.config import Config
from tgi_py.specs.projection import Projection, Role
from tgi_py.specs.quantization import QuantScheme
from tgi_py.specs.spec import DecoderSpec
from tgi_py.specs.tensors import Shapes, abbreviate, compare_shapes


@dataclass(frozen=True, slots=True)
class MedusaHeadLayout:
    """The weights of one head."""

    blocks: tuple[Projection, ...]
    out: Projection | None  # None if it uses the model's LM head


@dataclass(frozen=True, slots=True, kw_only=True)
class MedusaSpec:
    """Head k predicts the token k + 2 places after the one whose hidden state it reads."""

    hidden: int
    vocab_size: int
    num_heads: int
    num_blocks: int  # in each head
    shares_lm_head: bool  # TGI's second version
    scheme: QuantScheme | None = None

    @property
    def layout(self) -> tuple[MedusaHeadLayout, ...]:
        def block(name: str) -> Projection:
            return replace(Projection.whole(name, self.hidden, self.hidden, Role.BODY), bias=True)

        def head(index: int) -> MedusaHeadLayout:
            blocks = tuple(block(f"{index}.{i}.linear") for i in range(self.num_blocks))
            name = f"{index}.{self.num_blocks}"
            out = Projection.whole(name, self.vocab_size, self.hidden, Role.HEAD)
            return MedusaHeadLayout(blocks, None if self.shares_lm_head else out)

        return tuple(map(head, range(self.num_heads)))


def is_medusa(config: Mapping[str, Any] | None) -> bool:
    """Whether config.json is that of heads alone. A whole model may have that key too."""
    return bool(config and "medusa_num_heads" in config and "num_attention_heads" not in config)


def medusa_spec(config: Mapping[str, Any], target: DecoderSpec, shapes: Shapes) -> MedusaSpec:
    """Raises `Fault` unless the checkpoint has every head, in the target's sizes."""
    values = Config(config)
    num_blocks = values.integer("medusa_num_layers", 1, maximum=16)
    spec = MedusaSpec(
        hidden=target.hidden,
        vocab_size=target.vocab_size,
        num_heads=values.integer("medusa_num_heads", maximum=64),
        num_blocks=num_blocks,
        shares_lm_head=f"0.{num_blocks}.weight" not in shapes,
    )
    expected: dict[str, tuple[int, ...]] = {}
    for head in spec.layout:
        for matrix in (*head.blocks, *filter(None, [head.out])):
            expected[matrix.parts[0].tensor("weight")] = matrix.outputs, matrix.inputs
            if matrix.bias:
                expected[matrix.parts[0].tensor("bias")] = (matrix.outputs,)
    missing, misshapen = compare_shapes(expected, shapes)
    if missing:
        raise Fault(
            "missing-tensors",
            f"The checkpoint lacks tensors that its Medusa heads need: {abbreviate(missing)}",
            "take config.json and medusa_lm_head.safetensors from the same upload",
        )
    if misshapen:
        raise Fault(
            "draft-model-mismatch",
            f"These Medusa heads are for another model: {abbreviate(misshapen)}",
            "serve the model that their config.json names as base_model_name_or_path",
        )
    return spec
