"""LoRA slot allocation: LRU eviction, the byte budget, and no starvation."""

import random

import pytest

from tgi_py.front.lora.slot_allocator import LoraSlotAllocator, SlotRequest


def ask(allocator, key, size=1):
    request = SlotRequest(key, size)
    allocator.add(request)
    return request, allocator.advance()[0]


def test_the_least_recently_used_idle_adapter_goes_first():
    allocator = LoraSlotAllocator(num_slots=3, budget=10)
    requests = {key: ask(allocator, key)[0] for key in (b"busy", b"a", b"b")}
    allocator.remove(requests[b"b"])
    allocator.remove(requests[b"a"])
    assert [evicted.key for evicted in ask(allocator, b"c")[1]] == [b"b"]


def test_bytes_bound_residency_as_slots_do():
    allocator = LoraSlotAllocator(num_slots=8, budget=10)
    for key in (b"a", b"b", b"c"):
        allocator.remove(ask(allocator, key, 3)[0])
    assert [evicted.key for evicted in ask(allocator, b"large", 6)[1]] == [b"a", b"b"]


def test_a_busy_adapter_makes_way_and_reopens_if_the_other_gives_up():
    allocator = LoraSlotAllocator(num_slots=1, budget=10)
    ask(allocator, b"busy")
    other, late = ask(allocator, b"other")[0], ask(allocator, b"busy")[0]
    assert other.lora_slot is None and late.lora_slot is None
    allocator.remove(other)
    assert allocator.advance() == ([], [late])


@pytest.mark.parametrize("seed", range(20))
def test_none_in_use_is_evicted_and_none_starves(seed):
    """Two adapters are asked for at every tick, so they are never idle of their own accord."""
    rng = random.Random(seed)
    slots, sizes = rng.randint(1, 4), {bytes([i]): rng.randint(1, 10) for i in range(10)}
    allocator, waiting, running = LoraSlotAllocator(slots, budget=12), {}, {}
    for tick in range(600):
        for key in [b"\0", b"\1", rng.choice(list(sizes))]:
            request = SlotRequest(key, sizes[key])
            waiting[request] = tick
            allocator.add(request)
        ended = [request for request, end in running.items() if end <= tick]
        for request in ended + [request for request in waiting if rng.random() < 0.005]:
            running.pop(request, None)
            waiting.pop(request, None)
            allocator.remove(request)
        for request in allocator.advance()[1]:
            del waiting[request]
            running[request] = tick + rng.randint(2, 5)
        resident = allocator.resident
        assert all(resident[request.key] is request.lora_slot for request in running)
        assert sum(each.users for each in resident.values()) == len(running)
        assert sum(each.size for each in resident.values()) <= 12
        assert len({each.slot for each in resident.values()} & {*range(slots)}) == len(resident)
        # At worst each of the other adapters has one turn first, and the resident one drains.
        assert tick - min(waiting.values(), default=tick) <= 5 * (len(sizes) + 1)
