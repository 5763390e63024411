"""Where each of a tower's tokens lies in its image, and where each row of its output belongs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_py.protocol.media import ImagePixels
from tgi_py.specs.vision.spec import VisionSpec


@dataclass(frozen=True, slots=True)
class PatchGrid:
    """The tokens of one tile, in the tower's order.

    Attention does not depend on the order, so it is chosen to suit the rest: the patches of a
    block are consecutive, as the projector merges them, and so are the blocks of a window.
    """

    shape: tuple[int, int]  # rows and columns of patches
    rows: Tensor  # [tokens]: each one's patch. A class token has the first patch's
    columns: Tensor
    raster: Tensor  # [tokens]: each one's index in raster order, in which a class token is first
    blocks: Tensor  # [blocks]: the raster index of each, in the tower's order
    window_lengths: list[int]  # in tokens

    @classmethod
    def of(cls, spec: VisionSpec, pixels: ImagePixels) -> "PatchGrid":
        merge, (down, across) = spec.merge, spec.grid(pixels.shape)
        side = (spec.transformer and spec.transformer.window) or max(down, across)
        windows = [
            window.flatten()
            for band in torch.arange(down * across).view(down, across).split(side)
            for window in band.split(side, dim=1)
        ]
        blocks, inside = torch.cat(windows), torch.arange(merge**2)
        rows = (blocks[:, None] // across * merge + inside // merge).flatten()
        columns = (blocks[:, None] % across * merge + inside % merge).flatten()
        raster = rows * (across * merge) + columns
        if spec.embedding.class_token:
            rows, columns, raster, blocks = (
                torch.cat([each.new_zeros(1), each])
                for each in (rows, columns, raster + 1, blocks + 1)
            )
        lengths = [len(window) * merge**2 for window in windows]
        return cls((down * merge, across * merge), rows, columns, raster, blocks, lengths)

    def __len__(self) -> int:
        return len(self.rows)


def prompt_order(spec: VisionSpec, pixels: ImagePixels, grid: PatchGrid) -> Tensor:
    """For each image token of the prompt, its row among those that the projector gave.

    The row after the projector's last stands for LLaVA-NeXT's newline.
    """
    tiles, per_tile = pixels.shape[0], len(grid.blocks)
    by_tile = torch.arange(tiles)[:, None] * per_tile + grid.blocks.argsort()[spec.drop_first :]
    if not spec.newline:
        return by_tile.flatten()
    (down, across), side = pixels.layout[:2], grid.shape[0]
    whole = by_tile[1:].view(down, across, side, side).transpose(1, 2).reshape(down * side, -1)
    rows, columns = spec.unpadded(pixels.shape, pixels.layout)
    kept = whole[rows.start : rows.stop, columns.start : columns.stop]
    newlines = torch.full((len(kept), 1), tiles * per_tile)
    return torch.cat([by_tile[0], torch.cat([kept, newlines], dim=1).flatten()])
