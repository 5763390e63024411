"""A run of decoder layers: all of a model between its embedding and its head."""

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.decoder_layer import DecoderLayer
from tgi_py.specs.layout import StackLayout
from tgi_py.specs.spec import DecoderSpec, Wiring


class Stack:
    """The layers and the final norm. It reads the buffer `input`, and writes `output`."""

    def __init__(self, spec: DecoderSpec, layout: StackLayout, weights: LoadedWeights) -> None:
        self.entry_norm = weights.optional_norm(layout.entry_norm)
        self.layers = [
            DecoderLayer(spec, layer, weights, index) for index, layer in enumerate(layout.layers)
        ]
        self.input = Scratch("residual", spec.hidden)
        reads_residual = spec.wiring in (
            Wiring.NORMED_RESIDUAL,
            Wiring.POST_NORM,
            Wiring.OUTPUT_NORM,
        )
        self._normed = self.input if reads_residual else Scratch("normed", spec.hidden)
        self.output = self._normed if self.layers[-1].exit_norm else self.input
        self.scratch = (
            self.input,
            self._normed,
            *(scratch for layer in self.layers for scratch in layer.scratch),
        )

    def __call__(self, step: ForwardContext) -> None:
        residual, normed = step.scratch((self.input, self._normed))
        if self.entry_norm:
            step.ops.norm(residual, self.entry_norm, normed)
        for layer in self.layers:
            layer(step, residual, normed)
