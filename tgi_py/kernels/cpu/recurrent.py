"""Launches the CPU's recurrent kernels."""

from torch import Tensor

from tgi_py.kernels.batch import SHORT_ROW, Batch
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import CompilationUnit, Library, load
from tgi_py.kernels.cpu.native import recurrent as native
from tgi_py.kernels.cpu.native.constants import LINE_WORDS
from tgi_py.kernels.cpu.target import CpuTarget
from tgi_py.kernels.recurrent import (
    L2_EPS,
    ConvParams,
    LinearAttentionParams,
    RecurrentOps,
    ScanState,
    SelectiveScanParams,
)

RECURRENT_UNIT = CompilationUnit("recurrent", (native,))


def _row_args(batch: Batch) -> native.RowArgs:
    return native.RowArgs(
        batch.shape.rows, batch.row_starts, batch.row_slots, batch.row_lengths, batch.state_table
    )


def _state_args(state: ScanState) -> native.StateArgs:
    key_size, columns = state.matrices.shape[2:]
    return native.StateArgs(state.matrices, state.logs, key_size, columns, state.logs.shape[3])


class CpuRecurrentOps(RecurrentOps):
    """The recurrent ops of `CpuOps`. Only a model that calls them has them compiled."""

    target: CpuTarget
    _launch: Launcher

    @property
    def _recurrent(self) -> Library:
        return load(RECURRENT_UNIT, self.target)

    def causal_conv(
        self, x: Tensor, conv: ConvParams, ring: Tensor, batch: Batch, out: Tensor
    ) -> None:
        taps, channels = conv.weight.shape
        args = native.ConvArgs(conv.weight, conv.bias, taps, channels, conv.gated, ring.shape[1])
        self._launch(
            self._recurrent[native.causal_conv],
            batch.shape.rows * -(-channels // native.CONV_CHANNELS),
            taps * native.CONV_CHANNELS,
            *(x, args, ring, _row_args(batch), out),
        )

    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        beta: Tensor | None,
        params: LinearAttentionParams,
        state: ScanState,
        batch: Batch,
        out: Tensor,
    ) -> None:
        inputs = native.HeadArgs(
            q,
            k,
            v,
            dt,
            beta,
            params.heads // params.key_heads,
            params.value_size,
            params.rate,
            params.step_bias,
            params.skip,
            params.min_step,
            params.max_step,
            L2_EPS,
        )
        args, size = _state_args(state), params.key_size
        self._launch(
            self._recurrent[native.linear_attention],
            batch.shape.rows * params.heads,
            size * args.columns,
            *(inputs, args, _row_args(batch), out),
            scratch=size * native.COLUMNS + (SHORT_ROW + native.SPAN) * (args.record + size),
        )

    def selective_scan(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        params: SelectiveScanParams,
        state: ScanState,
        batch: Batch,
        out: Tensor,
    ) -> None:
        args = _state_args(state)
        self._launch(
            self._recurrent[native.selective_scan],
            batch.shape.rows * state.matrices.shape[1],
            LINE_WORDS * args.key_size * args.columns,
            *(x, dt, b, c, x.shape[1], params.rate, params.skip, args, _row_args(batch), out),
            scratch=(1 + args.key_size) * args.columns,
        )
