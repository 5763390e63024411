import random

import pytest

from tgi_py.front.lora.slot_allocator import LoraSlotAllocator, SlotRequest


def seat(residency, key, size=1):
    claim = SlotRequest(key, size)
    residency.add(claim)
    return claim, residency.advance()[0]


def test_the_least_recently_used_idle_adapter_goes_first():
    residency = LoraSlotAllocator(slots=3, budget=10)
    claims = {key: seat(residency, key)[0] for key in (b"busy", b"a", b"b")}
    residency.remove(claims[b"b"])
    residency.remove(claims[b"a"])
    assert [gone.key for gone in seat(residency, b"c")[1]] == [b"b"]


def test_bytes_bound_residency_as_slots_do():
    residency = LoraSlotAllocator(slots=8, budget=10)
    for key in (b"a", b"b", b"c"):
        residency.remove(seat(residency, key, 3)[0])
    assert [gone.key for gone in seat(residency, b"large", 6)[1]] == [b"a", b"b"]


def test_a_busy_adapter_makes_way_and_reopens_if_the_other_gives_up():
    residency = LoraSlotAllocator(slots=1, budget=10)
    seat(residency, b"busy")
    other, late = seat(residency, b"other")[0], seat(residency, b"busy")[0]
    assert other.seat is None and late.seat is None
    residency.remove(other)
    assert residency.advance() == ([], [late])


@pytest.mark.parametrize("seed", range(20))
def test_none_in_use_is_evicted_and_none_starves(seed):
    """Two adapters are asked for at every tick, so they are never idle of their own accord."""
    rng = random.Random(seed)
    slots, sizes = rng.randint(1, 4), {bytes([i]): rng.randint(1, 10) for i in range(10)}
    residency, waiting, running = LoraSlotAllocator(slots, budget=12), {}, {}
    for tick in range(600):
        for key in [b"\0", b"\1", rng.choice(list(sizes))]:
            claim = SlotRequest(key, sizes[key])
            waiting[claim] = tick
            residency.add(claim)
        ended = [claim for claim, end in running.items() if end <= tick]
        for claim in ended + [claim for claim in waiting if rng.random() < 0.005]:
            running.pop(claim, None)
            waiting.pop(claim, None)
            residency.remove(claim)
        for claim in residency.advance()[1]:
            del waiting[claim]
            running[claim] = tick + rng.randint(2, 5)
        seats = residency.seats
        assert all(seats[claim.key] is claim.seat for claim in running)
        assert sum(each.users for each in seats.values()) == len(running)
        assert sum(each.size for each in seats.values()) <= 12
        assert len({each.slot for each in seats.values()} & {*range(slots)}) == len(seats)
        # At worst each of the other adapters has one turn first, and the one seated drains.
        assert tick - min(waiting.values(), default=tick) <= 5 * (len(sizes) + 1)
