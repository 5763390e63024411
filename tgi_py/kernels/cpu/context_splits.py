"""Flash decoding: with too few tasks for the threads, attention divides each context too."""

from torch import Tensor

from tgi_py.kernels.batch import Batch
from tgi_py.kernels.cpu.launcher import Launcher
from tgi_py.kernels.cpu.library import Library
from tgi_py.kernels.cpu.native import partials
from tgi_py.kernels.cpu.native.cache import LayerArgs, TokenArgs
from tgi_py.kernels.cpu.native.constants import BLOCK, LINE_WORDS, SEGMENT

_MIN_TASKS_PER_THREAD = 4


def token_args(count: int, batch: Batch, sees_ahead: bool = False) -> TokenArgs:
    last_visible = batch.attends_until(sees_ahead)
    return TokenArgs(count, batch.slots, batch.positions, batch.block_table, last_visible)


class ContextSplits:
    """The splits of one attention launch, which would have `tasks` tasks with no split."""

    def __init__(
        self,
        launch: Launcher,
        threads: int,
        tasks: int,
        layer: LayerArgs,
        batch: Batch,
        count: int,
        sees_ahead: bool = False,
    ) -> None:
        self._launch, self._layer = launch, layer
        self.tokens = token_args(count, batch, sees_ahead)
        self.count = 1
        self.saved: Tensor | None = None  # a row for each token and head: its segments' partials
        if threads > 1 and tasks < _MIN_TASKS_PER_THREAD * threads:
            self.count = 2 * threads
            segments = -(-batch.block_table.shape[1] * BLOCK // SEGMENT)
            rows = count * layer.kv_heads * layer.group
            self.saved = launch.workspace("partials", rows, segments * (layer.padded + LINE_WORDS))

    def merge(self, library: Library, out: Tensor) -> None:
        """With one split there is nothing to do: attention wrote to `out` itself."""
        if self.saved is not None:
            size = self._layer.padded + LINE_WORDS
            arguments = self._layer, self.tokens, self.saved, out
            self._launch(
                library[partials.merge], len(self.saved), 4 * size, *arguments, scratch=size
            )
