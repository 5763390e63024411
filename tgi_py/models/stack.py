"""A run of layers: all of a decoder, an encoder or a tower between its embedding and its head."""

from torch import Tensor

from tgi_py.models.buffers import Scratch
from tgi_py.models.layers.base import LoadedWeights
from tgi_py.models.layers.context import ForwardContext
from tgi_py.models.layers.decoder_layer import DecoderLayer
from tgi_py.specs.layout import StackLayout
from tgi_py.specs.spec import StackSpec, Wiring


class Stack:
    """The layers and the final norm. It reads the buffer `input`, and writes `output`."""

    def __init__(self, spec: StackSpec, layout: StackLayout, weights: LoadedWeights) -> None:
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
        self.skips = spec.skips
        self._saved = {
            skip.source: Scratch(f"skip_{skip.source}", spec.hidden) for skip in spec.skips
        }
        self.scratch = (
            self.input,
            self._normed,
            *self._saved.values(),
            *(scratch for layer in self.layers for scratch in layer.scratch),
        )

    def __call__(self, step: ForwardContext, layers: range | None = None) -> None:
        """Runs all layers, or the next few. After any layer, `input` holds its hidden states."""
        residual, normed = step.scratch((self.input, self._normed))
        layers = range(len(self.layers)) if layers is None else layers
        if 0 in layers and self.entry_norm:
            step.ops.norm(residual, self.entry_norm, normed)
        elif 0 in layers and self._normed is not self.input:
            step.ops.moe_combine(residual, None, normed)  # a sum of one term: a copy
        for index in layers:
            if self.skips:
                self._skip(step, index, residual, normed)
            self.layers[index](step, residual, normed)

    def add_to_output(self, step: ForwardContext, layer: int, x: Tensor) -> None:
        """Adds x to the hidden states that `layer` has just left, as deepstack does."""
        residual, normed = step.scratch((self.input, self._normed))
        if norm := self.layers[layer].exit_norm:
            step.ops.add_norm(x, residual, norm, normed)
        else:
            step.ops.add(x, residual)

    def _skip(self, step: ForwardContext, index: int, residual: Tensor, normed: Tensor) -> None:
        """Saves this layer's input for later layers, and mixes earlier layers' inputs into it."""
        ops = step.ops
        saved = dict(zip(self._saved, step.scratch(self._saved.values()), strict=True))
        if index in saved:
            ops.moe_combine(residual, None, saved[index])  # a sum of one term: a copy
        for skip in self.skips:
            if skip.target == index:
                input_norm = self.layers[index - 1].exit_norm if index else self.entry_norm
                assert input_norm is not None
                ops.add(residual, residual, -skip.weight)
                ops.add_norm(saved[skip.source], residual, input_norm, normed, skip.weight)
