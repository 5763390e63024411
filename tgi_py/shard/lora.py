"""Loads LoRA adapters into a shard's adapter slots. The front decides which goes where."""

import torch

from tgi_py.kernels.ops import LoraBank
from tgi_py.models.decoder import Decoder
from tgi_py.models.lora import LoraSlicer
from tgi_py.models.model import LoadedModel
from tgi_py.settings import Settings
from tgi_py.weights.lora import read_adapter


class LoraLoader:
    """Writes this rank's slice of an adapter into the `LoraBank` of each layer that it targets.

    It creates those banks, so it must be made before any step is captured.
    """

    def __init__(self, model: LoadedModel, num_adapter_slots: int, settings: Settings) -> None:
        self._banks: dict[int, list[LoraBank]] = {}  # by adapter slot: those that it fills
        if not num_adapter_slots:
            return
        assert isinstance(model, Decoder)
        self._model, ops = model, model.ops
        # A step reads all of an adapter's weights, so they are 16-bit unless --dtype is float32.
        use_fp16 = ops.dtype == torch.float32 and settings.dtype != "float32"
        self._slicer = LoraSlicer(model, torch.float16 if use_fp16 else ops.dtype)
        for linear in model.linears:
            shape = len(linear.projection.columns), linear.projection.outputs
            max_rank = self._slicer.max_rank(linear.projection, settings.max_adapter_rank)
            linear.bank = ops.new_lora_bank(num_adapter_slots, *shape, max_rank)

    def load(self, adapter_slot: int, payload: bytes) -> int:
        """Fills an idle adapter slot, and returns the bytes used. Raises `Fault`."""
        self.evict(adapter_slot)
        weights = read_adapter(payload)
        if self._model.rank == 0:
            self._slicer.check(weights)
        filled = self._banks[adapter_slot] = []
        num_bytes = 0
        for linear in self._model.linears:
            assert linear.bank is not None
            if parts := self._slicer.parts(linear.projection, weights):
                filled.append(linear.bank)
                num_bytes += linear.bank.put(adapter_slot, parts)
        return num_bytes

    def evict(self, adapter_slot: int) -> None:
        for bank in self._banks.pop(adapter_slot, ()):
            bank.clear(adapter_slot)
