"""torch's two caching allocators. Memory that is new or freed holds poison."""

import weakref
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tests.support.cuda.streams import Context, Stream

# Repeated, it is a NaN in fp16, bf16 and fp32, and as an int32 it is far past any table.
_POISON = 0x7FFF
POISON_INT32 = _POISON << 16 | _POISON
_DEVICE_ROUNDING = 512


def _poisoned(size: int) -> np.ndarray:
    return np.full(-(-size // 8) * 4, _POISON, np.int16)


def _as_tensor(memory: np.ndarray, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(memory).view(dtype) if memory.size else torch.empty(0, dtype=dtype)


@dataclass(eq=False)
class Pool:
    """The memory that torch keeps for one stream, or for the graphs that share it."""

    allocated: int = 0
    reserved: int = 0
    graphs: int = 0  # while there are any, nothing goes back to the driver


class Allocation:
    """Device memory, freed when the last tensor on it dies.

    Queued work holds only `memory`, as a kernel holds only an address.
    """

    def __init__(self, owner: "DeviceMemory", pool: Pool, stream: Stream, size: int) -> None:
        self.memory = _poisoned(size)
        weakref.finalize(self, owner.free, pool, stream, self.memory).atexit = False

    def as_tensor(self, dtype: torch.dtype) -> Tensor:
        return _as_tensor(self.memory, dtype)


class DeviceMemory:
    """The device's bytes: those that torch has reserved, and those that the driver holds."""

    def __init__(self, context: Context, total: int) -> None:
        self._context = context
        self._pools: dict[object, Pool] = defaultdict(Pool)
        self.total = total
        self.driver_bytes = 0  # of graphs and of loaded kernels
        self.allocated = self.peak = 0
        # Memory whose address was taken stays mapped, so that a stale pointer reads poison.
        self.addressed: dict[int, np.ndarray] = {}

    @property
    def available(self) -> int:
        reserved = sum(pool.reserved for pool in list(self._pools.values()))
        return self.total - self.driver_bytes - reserved

    def pool(self, key: object) -> Pool:
        return self._pools[key]

    def allocate(self, size: int) -> Allocation:
        size += -size % _DEVICE_ROUNDING
        with self._context.lock:
            stream = self._context.current
            pool = self._pools[stream.capture.pool if stream.capture else stream]
            if pool.allocated + size - pool.reserved > self.available and not self._context.capture:
                self.empty_cache()
            self._check_room(pool.allocated + size - pool.reserved, "a tensor")
            pool.allocated += size
            pool.reserved = max(pool.reserved, pool.allocated)
            self.allocated += size
            self.peak = max(self.peak, self.allocated)
            return Allocation(self, pool, stream, size)

    def free(self, pool: Pool, stream: Stream, memory: np.ndarray) -> None:
        """torch may hand the bytes to the next work on the stream that allocated them."""
        with self._context.lock:
            pool.allocated -= memory.nbytes
            self.allocated -= memory.nbytes
            if stream.capture or stream.done < stream.queued:
                stream.submit(lambda: memory.fill(_POISON))
            else:
                memory.fill(_POISON)

    def take_for_driver(self, size: int, what: str) -> None:
        """The driver cannot use what torch has cached."""
        self._check_room(size, what)
        self.driver_bytes += size

    def empty_cache(self) -> None:
        for pool in list(self._pools.values()):
            if not pool.graphs:
                pool.reserved = pool.allocated

    def _check_room(self, size: int, what: str) -> None:
        if size > self.available:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory: {size} bytes for {what}, with {self.available} free"
            )


@dataclass(eq=False)
class PinnedBlock:
    """A piece of pinned memory, and where in each stream its last copy lies."""

    memory: np.ndarray
    in_use: bool = False
    copies: dict[Stream, int] = field(default_factory=dict)

    @property
    def idle(self) -> bool:
        return not self.in_use and all(s.done >= end for s, end in self.copies.items())

    def alias(self, tensor: Tensor) -> Tensor:
        """The same elements as `tensor`, without keeping the block from being reused."""
        flat = _as_tensor(self.memory, tensor.dtype)
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class PinnedMemory:
    """Blocks in sizes of powers of two, each reused once it is freed and its copies are done."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._by_size: dict[int, list[PinnedBlock]] = defaultdict(list)
        self._by_address: dict[int, PinnedBlock] = {}
        self.host_allocs: list[int] = []  # the size of each cudaHostAlloc

    def allocate(self, like: Tensor) -> Tensor:
        if not like.nbytes:
            return like
        size = 1 << (like.nbytes - 1).bit_length()
        with self._context.lock:
            block = next((block for block in self._by_size[size] if block.idle), None)
            if block is None:
                block = PinnedBlock(_poisoned(size))
                self._by_size[size].append(block)
                self._by_address[block.memory.ctypes.data] = block
                self.host_allocs.append(size)
            block.in_use = True
        block.memory.fill(_POISON)
        lent = block.memory[:]  # lives exactly as long as the tensor's storage
        weakref.finalize(lent, setattr, block, "in_use", False).atexit = False
        return _as_tensor(lent, like.dtype).as_strided(like.shape, like.stride())

    def block_of(self, tensor: Tensor) -> PinnedBlock | None:
        """None for pageable memory."""
        return self._by_address.get(tensor.untyped_storage().data_ptr())

    def empty_cache(self) -> None:
        for blocks in self._by_size.values():
            for block in [block for block in blocks if block.idle]:
                blocks.remove(block)
                del self._by_address[block.memory.ctypes.data]
                block.memory.fill(_POISON)
