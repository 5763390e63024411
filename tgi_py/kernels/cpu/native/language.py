"""The kernel language's decorators and parameter types."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

# A pointer, with the stride of its rows. The host passes a tensor, or None for null.
Floats = Annotated[Any, "f32"]
Ints = Annotated[Any, "i32"]
Longs = Annotated[Any, "i64"]
Bytes = Annotated[Any, "u8"]  # also for elements whose kind is a constant: see `cast`

Scratch = Annotated[Any, "f32", "scratch"]  # the running thread's own memory; the pool passes it
Const = Annotated[Any, "const"]  # known when compiling: each value makes its own code
Tile = Any  # rows x lanes of one element type, in registers


@dataclass(frozen=True, eq=False)
class Native:
    """A function of the kernel language. Only native code can call it."""

    source: Callable[..., Any]
    role: str  # the name of the decorator that made it

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self.source.__name__} runs only as native code")

    @property
    def parameters(self) -> list[Any]:
        """Their annotations, in order."""
        hints = get_type_hints(self.source, include_extras=True)
        return [hint for name, hint in hints.items() if name != "return"]


def kernel(source: Callable[..., None]) -> Native:
    """Marks an entry point. It does one task, whose index is its first parameter."""
    return Native(source, "kernel")


def inline(source: Callable[..., Any]) -> Native:
    """Marks a function that is inlined into each caller."""
    return Native(source, "inline")


def function(source: Callable[..., Any]) -> Native:
    """Marks a function that is never inlined, so that its loops have all the registers."""
    return Native(source, "function")


def primitive(source: Callable[..., Any]) -> Native:
    """Marks a function that runs at compile time, and emits LLVM IR through its first argument."""
    return Native(source, "primitive")


def unrolled(count: int) -> range:
    """A range whose loop is unrolled, so that its addresses become constant offsets."""
    return range(count)


def leaves(hints: list[Any]) -> Iterator[Any]:
    """The parameters that the host passes, with each named tuple replaced by its fields."""
    for hint in hints:
        if isinstance(hint, type) and issubclass(hint, tuple):
            yield from leaves(list(get_type_hints(hint, include_extras=True).values()))
        elif hint != Scratch:
            yield hint
