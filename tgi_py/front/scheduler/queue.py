"""The queue of sequences that wait for a batch slot, in order of priority, with ageing."""

from bisect import insort_left, insort_right
from collections.abc import Iterator
from typing import Generic

from tgi_py.front.scheduler.crash_blame import is_suspect
from tgi_py.front.scheduler.sequence import Owner, Sequence

# Ageing counts admissions, not seconds. Under a long backlog every request has waited for many
# seconds, and priorities would then stop making a difference.
MAX_TIMES_OVERTAKEN = 16


def has_aged(sequence: Sequence[Owner]) -> bool:
    """Whether so many more urgent sequences went first that no other may take its slot."""
    return sequence.times_overtaken >= MAX_TIMES_OVERTAKEN


class WaitingQueue(Generic[Owner]):
    """Crash suspects come first, then those that have aged, then by `priority` and arrival."""

    def __init__(self) -> None:
        self._sequences: list[Sequence[Owner]] = []

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence[Owner]]:
        return iter(self._sequences)

    @property
    def first(self) -> Sequence[Owner] | None:
        return self._sequences[0] if self._sequences else None

    def append(self, sequence: Sequence[Owner]) -> None:
        """Queues a sequence behind those of its priority."""
        insort_right(self._sequences, sequence, key=_order)

    def prepend(self, sequence: Sequence[Owner]) -> None:
        """Queues a sequence ahead of those of its priority."""
        insort_left(self._sequences, sequence, key=_order)

    def insert_by_arrival(self, sequence: Sequence[Owner]) -> None:
        """Queues a sequence that has waited elsewhere, ahead of the later ones of its priority."""
        insort_left(self._sequences, sequence, key=lambda each: (*_order(each), each.arrival))

    def discard(self, sequence: Sequence[Owner]) -> None:
        if sequence in self._sequences:
            self._sequences.remove(sequence)

    def take(self, sequence: Sequence[Owner]) -> None:
        """Removes a sequence that is being admitted, and ages the oldest less urgent one.

        Once that one has aged, it takes this one's priority, and is the next to be admitted.
        """
        self._sequences.remove(sequence)
        if not self._sequences or self._sequences[-1].priority <= sequence.priority:
            return
        overtaken = (other for other in self._sequences if other.priority > sequence.priority)
        oldest = min(overtaken, key=lambda other: other.arrival)
        oldest.times_overtaken += 1
        if has_aged(oldest):
            self._sequences.remove(oldest)
            oldest.priority = sequence.priority
            self.append(oldest)


def _order(sequence: Sequence[Owner]) -> tuple[bool, bool, int]:
    return not is_suspect(sequence), not has_aged(sequence), sequence.priority
