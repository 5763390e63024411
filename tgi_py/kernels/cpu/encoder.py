"""The CPU's encoder ops."""

from functools import partial

from torch import Tensor

from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.encoder import BidirectionalParams, Segments
from tgi_py.kernels.reference.encoder import ReferenceEncoderOps


class CpuEncoderOps(ReferenceEncoderOps):
    """The encoder ops of `CpuOps`."""

    _launch: Launcher

    def rope(self, x: Tensor, head_size: int, angles: Tensor, stride: int) -> None:
        self._launch.in_python(partial(super().rope, x, head_size, angles, stride))

    def bidirectional_attend(
        self,
        qkv: Tensor,
        attention: BidirectionalParams,
        segments: Segments,
        out: Tensor,
        first: int = 0,
    ) -> None:
        self._launch.in_python(
            partial(super().bidirectional_attend, qkv, attention, segments, out, first)
        )

    def pool(self, x: Tensor, spans: Tensor, out: Tensor, maximum: bool = False) -> None:
        self._launch.in_python(partial(super().pool, x, spans, out, maximum))
