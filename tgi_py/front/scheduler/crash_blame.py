"""Finds the request that crashes the shards, so that it alone is failed.

A crash does not say which sequence of the batch caused it. So one that is in the batch at
repeated crashes becomes a suspect, and the scheduler runs it alone. If the shards crash then, it
is to blame; if it generates enough tokens, it is cleared.
"""

from tgi_py.front.scheduler.sequence import Owner, Sequence

# A sequence is a suspect after this many crashes, each within `PROBATION_TOKENS` of the last.
SUSPECT_CRASHES = 2
PROBATION_TOKENS = 16


def is_suspect(sequence: Sequence[Owner]) -> bool:
    return sequence.num_crashes >= SUSPECT_CRASHES and _on_probation(sequence)


def record_crash(
    running: list[Sequence[Owner]],
) -> tuple[list[Sequence[Owner]], Sequence[Owner] | None]:
    """Counts a crash against the running sequences. Returns those to resume, and the culprit."""
    survivors, culprit = running, None
    if running and is_suspect(running[-1]):  # a suspect only ever runs alone
        survivors, culprit = running[:-1], running[-1]
    for sequence in survivors:
        sequence.num_crashes = sequence.num_crashes + 1 if _on_probation(sequence) else 1
        sequence.probation_end = len(sequence.tokens) + PROBATION_TOKENS
    return survivors, culprit


def _on_probation(sequence: Sequence[Owner]) -> bool:
    return len(sequence.tokens) < sequence.probation_end
