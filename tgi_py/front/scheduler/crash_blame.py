"""Finds the request that crashes the shards, so that it alone is failed.

A crash does not say which sequence of the batch caused it. So one that is in the batch at
repeated crashes becomes a suspect, and the scheduler runs it alone. If the shards crash then, it
is to blame; if it generates enough tokens, it is cleared.
"""

from tgi_py.front.scheduler.sequence import Owner, Sequence

# A sequence is a suspect after this many crashes, each within `PROBATION_TOKENS` of the last.
SUSPECT_CRASHES = 2
PROBATION_TOKENS = 16
# After this many, it is blamed even if it was not alone. Else a steady supply of other work
# would let it crash the shards for ever.
MAX_CRASHES = 6


def is_suspect(sequence: Sequence[Owner]) -> bool:
    return sequence.num_crashes >= SUSPECT_CRASHES and _on_probation(sequence)


def record_crash(
    running: list[Sequence[Owner]], in_crash: set[Sequence[Owner]], has_other_cause: bool
) -> tuple[list[Sequence[Owner]], Sequence[Owner] | None]:
    """Counts a crash against the sequences that were in it. Returns those to resume, and a culprit.

    `in_crash` includes sequences that have been cancelled since. `has_other_cause` says that the
    shards were also loading an adapter or a grammar.
    """
    present = [sequence for sequence in running if sequence in in_crash]
    culprit = None
    if present and is_suspect(last := present[-1]):
        was_alone = len(in_crash) == 1 and not has_other_cause
        culprit = last if was_alone or last.num_crashes >= MAX_CRASHES else None
    for sequence in present:
        sequence.num_crashes = sequence.num_crashes + 1 if _on_probation(sequence) else 1
        sequence.probation_end = len(sequence.tokens) + PROBATION_TOKENS
    return [sequence for sequence in running if sequence is not culprit], culprit


def _on_probation(sequence: Sequence[Owner]) -> bool:
    return len(sequence.tokens) < sequence.probation_end
