"""Decides which adapters hold a LoRA slot on the shards, and which requests wait for one."""

from collections import OrderedDict
from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(eq=False, slots=True)
class LoraSlot:
    """A LoRA slot that is assigned to an adapter."""

    key: bytes  # the adapter's digest
    slot: int
    size: int  # in bytes
    users: int = 0  # the requests that hold it


@dataclass(eq=False, slots=True)
class SlotRequest:
    """One request's need for an adapter. `lora_slot` is set once it is granted."""

    key: bytes
    size: int
    lora_slot: LoraSlot | None = None


class LoraSlotAllocator:
    """Assigns LoRA slots first come, first served, and never evicts an adapter that is in use.

    A request for a resident adapter does not queue. That could let a busy adapter keep its slot for
    ever, so the oldest request that lacks room marks the slots that it needs as draining: they take
    no new requests.
    """

    def __init__(self, num_slots: int, budget: int) -> None:
        self.budget = budget  # in bytes, for all adapters together
        self.resident: OrderedDict[bytes, LoraSlot] = OrderedDict()  # least recently used first
        self._free = list(range(num_slots))
        self._waiting: dict[SlotRequest, None] = {}
        self._draining: list[LoraSlot] = []
        self._draining_for: SlotRequest | None = None

    def add(self, request: SlotRequest) -> None:
        assert request.size <= self.budget
        self._waiting[request] = None

    def remove(self, request: SlotRequest) -> None:
        """Ends a request, granted or not. A second call does nothing."""
        self._waiting.pop(request, None)
        lora_slot, request.lora_slot = request.lora_slot, None
        if lora_slot is not None:
            lora_slot.users -= 1
            self.resident.move_to_end(lora_slot.key)

    def evict(self, lora_slot: LoraSlot) -> None:
        assert not lora_slot.users
        del self.resident[lora_slot.key]
        heappush(self._free, lora_slot.slot)

    def advance(self) -> tuple[list[LoraSlot], list[SlotRequest]]:
        """Grants what it can. Returns the evicted LoRA slots and the granted requests."""
        evicted: list[LoraSlot] = []
        granted: list[SlotRequest] = []
        if self._draining_for not in self._waiting:
            self._draining = []
        while True:
            for request in list(self._waiting):
                lora_slot = self.resident.get(request.key)
                if lora_slot and lora_slot not in self._draining:
                    del self._waiting[request]
                    request.lora_slot = lora_slot
                    lora_slot.users += 1
                    granted.append(request)
            not_resident = (each for each in self._waiting if each.key not in self.resident)
            oldest = next(not_resident, None)
            if oldest is None or not self._make_room(oldest, evicted):
                return evicted, granted
            self.resident[oldest.key] = LoraSlot(oldest.key, heappop(self._free), oldest.size)

    def _make_room(self, request: SlotRequest, evicted: list[LoraSlot]) -> bool:
        """Evicts adapters for a request, or starts draining them if any is still in use."""
        victims = self._victims(request.size)
        if any(lora_slot.users for lora_slot in victims):
            # A slot stays draining as long as this request waits, so it is sure to empty.
            self._draining += [victim for victim in victims if victim not in self._draining]
            self._draining_for = request
            return False
        for lora_slot in victims:
            self.evict(lora_slot)
        evicted += victims
        self._draining = []
        return True

    def _victims(self, size: int) -> list[LoraSlot]:
        """The slots to evict: idle ones, then draining ones, then those with the fewest users."""
        bytes_to_free = size + sum(each.size for each in self.resident.values()) - self.budget
        victims: list[LoraSlot] = []
        for lora_slot in sorted(
            self.resident.values(), key=lambda s: (s.users > 0, s not in self._draining, s.users)
        ):
            if bytes_to_free <= 0 and (self._free or victims):
                break
            victims.append(lora_slot)
            bytes_to_free -= lora_slot.size
        return victims
