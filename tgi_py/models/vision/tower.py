"""`VisionTower`: patch embedding, layers and projector, for every family and back end."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tgi_py.errors import InvalidRequest
from tgi_py.kernels.ops import Ops
from tgi_py.models.layers.base import loaded_bytes
from tgi_py.models.vision.grid import PatchGrid, prompt_order
from tgi_py.models.vision.job import EncodeJob, Slicer, Slices
from tgi_py.models.vision.positions import learned_positions
from tgi_py.models.vision.stages import Stages
from tgi_py.models.vision.transformer import LayersPass, TowerLayers
from tgi_py.protocol.media import ImagePixels
from tgi_py.specs.pieces import Parameter, Piece
from tgi_py.specs.vision.layout import max_slice_patches, working_bytes
from tgi_py.specs.vision.spec import VisionSpec


class VisionTower:
    """Turns an image into the rows that replace its tokens' embeddings.

    `loaded` has what the loader packed for each of `tower_pieces`. Images vary in size, so the
    tower is never captured: it runs eagerly, and moves data with torch between its ops.
    """

    def __init__(self, spec: VisionSpec, loaded: Mapping[Piece, Any], ops: Ops) -> None:
        self.spec, self.ops = spec, ops
        embedding, device = spec.embedding, ops.device
        self._scale = torch.tensor(spec.pixel_scale, device=device).repeat(spec.patch**2)
        self._shift = torch.tensor(spec.pixel_shift, device=device).repeat(spec.patch**2)
        self._patch_embedding = Stages(embedding.stages, loaded, ops)
        self._positions = loaded[embedding.positions] if embedding.positions else None
        self._after_positions = Stages(embedding.after_positions, loaded, ops)
        self.layers = TowerLayers(spec, loaded, ops) if spec.transformer else None
        self._projectors = [Stages(projector.stages, loaded, ops) for projector in spec.projectors]
        vectors = {key.name: value for key, value in loaded.items() if isinstance(key, Parameter)}
        self._class_token = vectors.get(embedding.class_token or "")
        self._newline = vectors.get(spec.newline or "")

        self._slice_patches = max_slice_patches(on_gpu := device.type != "cpu")
        self.weight_bytes = loaded_bytes(loaded)
        # The most that one job allocates.
        self.working_bytes = working_bytes(spec, ops.dtype.itemsize, on_gpu)

    def encode(self, pixels: ImagePixels, max_cost: float = math.inf) -> EncodeJob:
        """A job that has not begun. Only a slice of 64 patches may exceed `max_cost` FLOPs."""
        self._check(pixels)
        slicer = Slicer(max_cost, self._slice_patches, self.spec.merge**2)
        return EncodeJob(self._encode(pixels, slicer))

    def warm_up(self) -> None:
        """Runs one block of patches, so that no image has to wait for a kernel to compile."""
        spec, patches = self.spec, self.spec.merge**2
        x = self._patch_embedding(self._empty(patches, 3 * spec.patch**2).zero_())
        self.ops.add(x.clone(), x)
        x = self._after_positions(x)
        if self.layers:
            self.layers.run_on_zeros(self.ops, patches + 1)
        for projector, stages in zip(spec.projectors, self._projectors, strict=True):
            stages(x.repeat(1, len(projector.depths)))

    def _check(self, pixels: ImagePixels) -> None:
        spec, (tiles, height, width) = self.spec, pixels.shape
        side = spec.patch * spec.merge
        if spec.image_size:
            fits = height == width == spec.image_size
        else:
            fits = min(height, width) > 0 and height % side == width % side == 0
        if spec.newline:
            fits = fits and len(pixels.layout) == 4 and math.prod(pixels.layout[:2]) == tiles - 1
        if not (fits and tiles and len(pixels.data) == 3 * tiles * height * width):
            wanted = f"{spec.image_size} pixels" if spec.image_size else f"a multiple of {side}"
            raise InvalidRequest(
                f"the image processor gave {tiles} tiles of {width}x{height} pixels, and the "
                f"vision tower takes sides of {wanted}"
            )

    def _encode(self, pixels: ImagePixels, slicer: Slicer) -> Slices[Tensor]:
        yield 0.0
        spec, ops, grid = self.spec, self.ops, PatchGrid.of(self.spec, pixels)
        image = torch.frombuffer(bytearray(pixels.data), dtype=torch.uint8).view(*pixels.shape, 3)
        image, per_tile = image.to(ops.device), len(grid.blocks)
        features = self._empty(len(image) * per_tile + 1, spec.width)
        if self._newline is not None:
            features[-1] = self._newline
        # Tiles do not see each other. Few at a time keep a CPU's activations in its caches.
        together = max(1, self._slice_patches // len(grid))
        for first in range(0, len(image), together):
            tiles = image[first : first + together]
            out = features[first * per_tile :][: len(tiles) * per_tile]
            yield from self._encode_tiles(tiles, grid, slicer, out)
        order = prompt_order(spec, pixels, grid)
        if torch.equal(order, torch.arange(len(features) - 1)):
            return features[:-1]
        output = self._empty(len(order), spec.width)
        ops.gather(features, order.to(ops.device, torch.int32), output)
        return output

    def _encode_tiles(
        self, tiles: Tensor, grid: PatchGrid, slicer: Slicer, out: Tensor
    ) -> Slices[None]:
        spec, hidden = self.spec, self._empty(len(tiles) * len(grid), self.spec.hidden)
        for rows, cost in slicer(len(hidden), self._patch_embedding.cost):
            yield cost
            hidden[rows] = self._embed(tiles, grid, torch.arange(rows.start, rows.stop))

        layers = self.layers and LayersPass(self.layers, grid, hidden, slicer)
        states: dict[int, Tensor] = {}  # by depth, for a projector that reads several
        outputs = out.split(spec.text_hidden, dim=1)
        for depth in range(1 + (spec.transformer.depth if spec.transformer else 0)):
            if layers and depth:
                yield from layers.run(depth - 1)
            for each, stages, columns in zip(
                spec.projectors, self._projectors, outputs, strict=True
            ):
                if depth == max(each.depths):
                    inputs = [hidden if d == depth else states[d] for d in each.depths]
                    yield from self._project(stages, inputs, slicer, columns)
                elif depth in each.depths:
                    states[depth] = hidden.clone()

    def _embed(self, tiles: Tensor, grid: PatchGrid, indices: Tensor) -> Tensor:
        """The transformer's input for these tokens of the tiles."""
        patch, (down, across) = self.spec.patch, grid.shape
        tokens = indices % len(grid)
        patches = tiles[:, : down * patch, : across * patch]
        patches = patches.unflatten(2, (across, patch)).unflatten(1, (down, patch))
        patches = patches[indices // len(grid), grid.rows[tokens], :, grid.columns[tokens]]
        normalized = torch.addcmul(self._shift, patches.flatten(1).float(), self._scale)
        x = self._patch_embedding(normalized.to(self.ops.dtype))
        if self._class_token is not None:
            x[tokens == 0] = self._class_token.to(x.dtype)
        if self._positions is not None:
            positions = learned_positions(self._positions, self.spec.embedding.table, grid, tokens)
            self.ops.add(positions.to(x.dtype), x)
        return self._after_positions(x)

    def _project(
        self, stages: Stages, inputs: list[Tensor], slicer: Slicer, out: Tensor
    ) -> Slices[None]:
        for rows, cost in slicer(len(inputs[0]), stages.cost):
            yield cost
            x = torch.cat([each[rows] for each in inputs], dim=1)
            out[rows.start // slicer.block : rows.stop // slicer.block] = stages(x)

    def _empty(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, dtype=self.ops.dtype, device=self.ops.device)
