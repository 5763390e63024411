"""The CPU's encoder ops."""

from torch import Tensor

from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, load
from tgi_py.kernels.cpu.native import encoder
from tgi_py.kernels.cpu.native.cache import NO_WINDOW
from tgi_py.kernels.cpu.native.constants import LINE_WORDS
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.encoder import BidirectionalParams, EncoderOps, Segments

ENCODER_UNIT = CompilationUnit("encoder", (encoder,))


class CpuEncoderOps(EncoderOps):
    """The encoder ops of `CpuOps`."""

    target: CpuTarget
    _launch: Launcher

    def rope(self, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
        arguments = x, x.shape[1], head_size, angles, angles.shape[1] // 2, stride
        self._launch(load(ENCODER_UNIT, self.target)[encoder.rope], *x.shape, *arguments)

    def bidirectional_attend(
        self,
        qkv: Tensor,
        attention: BidirectionalParams,
        segments: Segments,
        out: Tensor,
        first: int = 0,
    ) -> None:
        size, bias, count = attention.head_size, attention.distance_bias, len(segments.starts) - 1
        layer = encoder.AttentionArgs(
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            size=size,
            padded=size + -size % LINE_WORDS,
            scale=attention.scale,
            radius=NO_WINDOW if attention.radius is None else min(attention.radius, NO_WINDOW),
            cap=attention.cap or 0,
            bias=bias,
            reach=0 if bias is None else bias.shape[1] // 2,
        )
        block_and_scores = 2 * encoder.KEYS * (layer.padded + 2 * self.target.tiling.lanes)
        self._launch(
            load(ENCODER_UNIT, self.target)[encoder.bidirectional_attend],
            attention.heads * (count + len(out) // encoder.CHUNK) if count else 0,
            encoder.KEYS * size,
            *(qkv, layer, encoder.QueryRange(segments.starts, count, first, len(out)), out),
            scratch=block_and_scores + encoder.CHUNK * (2 * layer.padded + 3),
        )

    def pool(self, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
        entry = load(ENCODER_UNIT, self.target)[encoder.pool]
        self._launch(
            entry, len(out), x.numel() // max(len(out), 1), x, x.shape[1], spans, maximum, out
        )
