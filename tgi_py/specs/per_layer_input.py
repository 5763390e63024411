"""Gemma 4's per-layer inputs: a small embedding of the token for each layer to mix in."""

from dataclasses import dataclass, replace

from tgi_py.specs.activation import Activation
from tgi_py.specs.layers.base import LayerSite
from tgi_py.specs.pieces import NormSource
from tgi_py.specs.projection import Projection, Role


@dataclass(frozen=True, slots=True)
class PerLayerEmbeddingLayout:
    """The weights that make all layers' inputs at once."""

    table: Projection
    projection: Projection  # of the token's usual embedding
    norm: NormSource  # of each layer's part of that projection


@dataclass(frozen=True, slots=True)
class PerLayerInputLayout:
    """The weights with which one layer adds its input to the residual stream."""

    gate: Projection
    projection: Projection
    norm: NormSource


@dataclass(frozen=True, slots=True)
class PerLayerInput:
    """The sizes of the per-layer inputs. Every shard holds all of their weights."""

    width: int  # of one layer's
    vocab_size: int
    activation: Activation

    def embedding_layout(self, model: LayerSite, layers: int) -> PerLayerEmbeddingLayout:
        total = layers * self.width
        # The model divides the projection by sqrt(hidden) before the norm. That equals this eps.
        norm_site = replace(model, eps=model.eps * model.hidden)
        return PerLayerEmbeddingLayout(
            model.replicated("embed_tokens_per_layer", self.vocab_size, total, Role.EMBEDDING),
            model.replicated("per_layer_model_projection", total, model.hidden, Role.BODY),
            norm_site.norm("per_layer_projection_norm", self.width),
        )

    def layer_layout(self, site: LayerSite) -> PerLayerInputLayout:
        return PerLayerInputLayout(
            site.replicated("per_layer_input_gate", self.width, site.hidden, Role.BODY),
            site.replicated("per_layer_projection", site.hidden, self.width, Role.BODY),
            site.norm("post_per_layer_input_norm"),
        )
