"""Collects the faults of independent checks, so that one run reports them all."""

from collections.abc import Iterator
from contextlib import contextmanager

from tgi_py.errors import Fault, Faults
from tgi_py.store.gather import each_fault


class FaultList(list[Fault]):
    """The faults found so far, in order."""

    @contextmanager
    def collect(self) -> Iterator[None]:
        """A `Fault` ends the block and joins the list, unless the list already has it."""
        try:
            yield
        except Fault as fault:
            known = set(map(str, self))
            self.extend(each for each in each_fault(fault) if str(each) not in known)

    def raise_if_any(self) -> None:
        if self:
            raise Faults(self)
