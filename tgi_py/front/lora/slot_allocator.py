"""Which adapters have a slot on the shards, and who waits for one."""

from collections import OrderedDict
from dataclasses import dataclass
from heapq import heappop, heappush


@dataclass(eq=False, slots=True)
class LoraSlot:
    """An adapter's hold on a slot and on a part of the budget."""

    key: bytes
    slot: int
    size: int
    users: int = 0


@dataclass(eq=False, slots=True)
class SlotRequest:
    """One request's need for an adapter."""

    key: bytes
    size: int
    seat: LoraSlot | None = None


class LoraSlotAllocator:
    """Seats adapters in the order in which they were asked for, and never unseats one in use.

    A claim on a seated adapter does not queue. So that a busy adapter cannot hold its seat for
    ever, the oldest claim that lacks room closes the seats that it needs to newcomers.
    """

    def __init__(self, slots: int, budget: int) -> None:
        self.budget = budget
        self.seats: OrderedDict[bytes, LoraSlot] = OrderedDict()  # least recently used first
        self._free = list(range(slots))
        self._waiting: dict[SlotRequest, None] = {}
        self._closed: list[LoraSlot] = []
        self._closed_for: SlotRequest | None = None

    def add(self, claim: SlotRequest) -> None:
        assert claim.size <= self.budget
        self._waiting[claim] = None

    def remove(self, claim: SlotRequest) -> None:
        """Ends a claim, seated or not. A second call does nothing."""
        self._waiting.pop(claim, None)
        seat, claim.seat = claim.seat, None
        if seat is not None:
            seat.users -= 1
            self.seats.move_to_end(seat.key)

    def vacate(self, seat: LoraSlot) -> None:
        assert not seat.users
        del self.seats[seat.key]
        heappush(self._free, seat.slot)

    def advance(self) -> tuple[list[LoraSlot], list[SlotRequest]]:
        """Returns the seats that it vacated, and the claims that it seated."""
        vacated: list[LoraSlot] = []
        seated: list[SlotRequest] = []
        if self._closed_for not in self._waiting:
            self._closed = []
        while True:
            for claim in list(self._waiting):
                if (seat := self.seats.get(claim.key)) and seat not in self._closed:
                    del self._waiting[claim]
                    claim.seat = seat
                    seat.users += 1
                    seated.append(claim)
            first = next((claim for claim in self._waiting if claim.key not in self.seats), None)
            if first is None or not self._make_room(first, vacated):
                return vacated, seated
            self.seats[first.key] = LoraSlot(first.key, heappop(self._free), first.size)

    def _make_room(self, claim: SlotRequest, vacated: list[LoraSlot]) -> bool:
        victims = self._victims(claim.size)
        if any(seat.users for seat in victims):
            # A closed seat never reopens for the same claim, so it is sure to drain.
            self._closed += [seat for seat in victims if seat not in self._closed]
            self._closed_for = claim
            return False
        for seat in victims:
            self.vacate(seat)
        vacated += victims
        self._closed = []
        return True

    def _victims(self, size: int) -> list[LoraSlot]:
        """The seats to give up: idle ones, then closed ones, then those with the fewest users."""
        lacking = size + sum(seat.size for seat in self.seats.values()) - self.budget
        victims: list[LoraSlot] = []
        for seat in sorted(
            self.seats.values(), key=lambda s: (s.users > 0, s not in self._closed, s.users)
        ):
            if lacking <= 0 and (self._free or victims):
                break
            victims.append(seat)
            lacking -= seat.size
        return victims
