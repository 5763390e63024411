"""A shard's adapter slots. The front decides what they hold."""

import torch

from tgi_py.kernels.ops import LoraBank
from tgi_py.models.decoder import Decoder
from tgi_py.models.lora import LoraSlicer
from tgi_py.models.model import LoadedModel
from tgi_py.settings import Settings
from tgi_py.weights.lora import read_adapter


class LoraLoader:
    """Gives each linear layer its bank, so it must be made before any step is recorded."""

    def __init__(self, model: LoadedModel, slots: int, settings: Settings) -> None:
        self._banks: dict[int, list[LoraBank]] = {}  # those that each slot fills
        if not slots:
            return
        assert isinstance(model, Decoder)
        self._model, ops = model, model.ops
        # A step reads every factor that it uses, so they are kept in 16 bits unless asked.
        narrow = ops.dtype == torch.float32 and settings.dtype != "float32"
        self._cutter = LoraSlicer(model, torch.float16 if narrow else ops.dtype)
        for linear in model.linears:
            shape = len(linear.projection.columns), linear.projection.outputs
            linear.bank = ops.new_lora_bank(slots, *shape, settings.max_adapter_rank)

    def load(self, slot: int, payload: bytes) -> int:
        """Fills an idle slot, and returns the bytes used. Raises `Fault`."""
        self.evict(slot)
        changes = read_adapter(payload)
        if self._model.rank == 0:
            self._cutter.check(changes)
        filled = self._banks[slot] = []
        size = 0
        for linear in self._model.linears:
            if linear.bank is not None and (
                parts := self._cutter.parts(linear.projection, changes)
            ):
                filled.append(linear.bank)
                size += linear.bank.put(slot, parts)
        return size

    def evict(self, slot: int) -> None:
        for bank in self._banks.pop(slot, ()):
            bank.clear(slot)
