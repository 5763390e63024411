"""Device tensors, and a dispatch mode that queues torch's ops and copies on the current stream."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.cuda.memory import Allocation, DeviceMemory
from tests.support.cuda.streams import CudaError

if TYPE_CHECKING:
    from tests.support.cuda.api import FakeCuda

aten = torch.ops.aten

# A CPU build of torch cannot so much as slice a tensor that claims to be on `cuda`.
DEVICE = torch.device("meta")
_HOST = torch.device("cpu")
_UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
_CUBLAS = {aten.mm, aten.addmm, aten.bmm}


class DeviceTensor(Tensor):
    """A tensor on the device. `values` is what its memory holds now, whatever is still queued."""

    values: Tensor  # type: ignore[assignment]
    allocation: Allocation
    memory: DeviceMemory

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, values: Tensor, allocation: Allocation, memory: DeviceMemory) -> Any:
        self = Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            values.stride(),
            values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        self.values, self.allocation, self.memory = values, allocation, memory
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise CudaError(f"{op} ran outside the stand-in: a new thread needs `cuda.attach()`")

    def data_ptr(self) -> int:
        self.memory.addressed[id(self.allocation.memory)] = self.allocation.memory
        return self.values.data_ptr()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({tuple(self.shape)}, {self.dtype})"


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A copy of nested arguments, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **map_tensors(change, fields))
    return value


def freeze(arguments: Any) -> Any:
    """A launch's arguments as CUDA keeps them: device addresses, and scalars by value."""

    def address(tensor: Tensor) -> Tensor:
        if isinstance(tensor, DeviceTensor):
            return tensor.values
        if tensor.dim() or tensor.device != _HOST:
            raise CudaError(f"a kernel was given a tensor on {tensor.device}, not on the device")
        return tensor.clone()

    return map_tensors(address, arguments)


class DeferredDispatch(TorchDispatchMode):
    """Runs ops on host tensors at once, and queues those on device tensors."""

    def __init__(self, cuda: "FakeCuda") -> None:
        super().__init__()
        self._cuda = cuda

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            host = op(*args, **kwargs | {"pin_memory": False})
            pinned = self._cuda.pinned.allocate(host)
            return pinned if op.overloadpacket in _UNINITIALIZED else pinned.copy_(host)
        if DeviceTensor not in types and kwargs.get("device") != DEVICE:
            return op(*args, **kwargs)
        if op is aten.copy_.default:
            return self._copy(*args, **kwargs)
        if op is aten._to_copy.default:
            return self._to(args[0], kwargs)
        if op.is_view:
            base = args[0]
            views = op(base.values, *args[1:], **kwargs)
            return map_tensors(lambda v: DeviceTensor(v, base.allocation, base.memory), views)
        if op is aten._local_scalar_dense.default:
            self._cuda.context.current.synchronize()
            return args[0].values.item()
        if _shape_depends_on_values(op, args):
            self._cuda.context.current.synchronize()
            return self._run_later(op, args, kwargs, shapes_from=lambda values: values)
        if op._schema.is_mutable:
            return self._run_in_place(op, args, kwargs)
        return self._run_later(op, args, kwargs, shapes_from=torch.zeros_like)

    def _allocate(self, like: Tensor) -> DeviceTensor:
        memory = self._cuda.memory
        allocation = memory.allocate(like.untyped_storage().nbytes())
        values = allocation.as_tensor(like.dtype).as_strided(like.shape, like.stride())
        return DeviceTensor(values, allocation, memory)

    def _submit(self, op: Any, args: Any, work: Callable[[], object]) -> None:
        if op.overloadpacket in _CUBLAS:
            layout = tuple((a.shape, a.stride(), a.dtype) for a in args if isinstance(a, Tensor))
            self._cuda.call_cublas((op, layout), lambda size: self._allocate(torch.empty(size)))
        self._cuda.context.current.submit(work)

    def _run_in_place(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        if torch.Tag.inplace_view in op.tags or len(op._schema.returns) != 1:
            raise NotImplementedError(f"{op} is not modelled")
        values, named = freeze((args, kwargs))
        if op is aten.mm.dtype_out:  # it has no CPU kernel
            x, y, dtype = values
            self._submit(op, args, lambda: torch.mm(x.to(dtype), y.to(dtype), **named))
        else:
            self._submit(op, args, lambda: op(*values, **named))
        return kwargs.get("out", args[0])

    def _run_later(self, op: Any, args: Any, kwargs: Any, shapes_from: Any) -> Any:
        """For an op that makes new tensors. A run on stand-in values gives their shapes."""
        values, named = freeze((args, kwargs | ({"device": _HOST} if "device" in kwargs else {})))
        outs = map_tensors(self._allocate, op(*map_tensors(shapes_from, values), **named))
        single, targets = isinstance(outs, Tensor), freeze(outs)

        def run() -> None:
            results = op(*values, **named)
            for target, result in [(targets, results)] if single else zip(targets, results):  # noqa: B905
                target.copy_(result)

        if op.overloadpacket not in _UNINITIALIZED:
            self._submit(op, args, run)
        return outs

    def _to(self, source: Tensor, options: dict[str, Any]) -> Tensor:
        non_blocking = options.get("non_blocking", False)
        target = torch.empty_like(
            source.values if isinstance(source, DeviceTensor) else source,
            dtype=options.get("dtype"),
            memory_format=options.get("memory_format") or torch.preserve_format,
        )
        if (options.get("device") or source.device) == DEVICE:
            target = self._allocate(target)
        elif non_blocking:
            target = self._cuda.pinned.allocate(target)
        return self._copy(target, source, non_blocking)

    def _copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        stream = self._cuda.context.current
        if isinstance(target, DeviceTensor) and isinstance(source, DeviceTensor):
            return self._run_in_place(aten.copy_.default, (target, source), {})
        uploads = isinstance(target, DeviceTensor)
        device, host = (freeze(target), source) if uploads else (freeze(source), target)
        # torch sends a strided or converted copy through a pageable temporary.
        direct = host.is_contiguous() and host.dtype == device.dtype
        block = self._cuda.pinned.block_of(host) if direct else None
        if block:
            host = block.alias(host)
        elif not host.numel():
            return target
        elif stream.capture:
            stream.capture.refuse("a copy to or from pageable memory")
        elif uploads:
            host = host.clone()  # the driver reads pageable memory before it returns
        stream.submit(lambda: device.copy_(host) if uploads else host.copy_(device))
        if block:
            block.copies[stream] = stream.queued
        if not non_blocking or not (block or uploads):
            stream.synchronize()
        return target


def _shape_depends_on_values(op: Any, args: Any) -> bool:
    """Such an op, like `nonzero` or indexing by a mask, makes the host wait for the stream."""
    if op is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags
