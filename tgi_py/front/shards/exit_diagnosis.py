"""Explains why a shard process died, from its exit status and its peak memory."""

import signal

from tgi_py.errors import Fault
from tgi_py.front.shards.process import Exit
from tgi_py.protocol.grpc_errors import MEMORY_ADVICE

# A SIGKILL above this share of the memory limit is put down to the OOM killer. It is below 1
# because other processes count against the same limit.
_OOM_FRACTION = 0.7
_DEFAULT_REMEDY = (
    "please report it with this log; --kernels reference is slow, but may get round it"
)
_REMEDIES: dict[int, str] = {
    signal.SIGKILL: "memory does not look like the cause, so find what sent the signal",
    signal.SIGILL: "the processor lacks an instruction that torch or the kernels use; in a "
    "virtual machine pass the host's CPU model through, or try --kernels reference",
    signal.SIGBUS: "a mapped file shrank or /dev/shm is full; in a container, raise --shm-size",
}


def explain_exit(
    name: str, phase: str, exit: Exit, host_peak_memory: int, memory_limit: int
) -> Fault:
    """The fault to report for a dead shard, with the remedy for its likeliest cause.

    `host_peak_memory` is an estimate for all of this host's shards, which share `memory_limit`.
    """
    cause = f"exited with status {exit.code}"
    if exit.code < 0:
        signal_names = {int(known): known.name for known in signal.Signals}
        description = (signal.strsignal(-exit.code) or "unknown").lower()
        signal_name = signal_names.get(-exit.code, f"signal {-exit.code}")
        cause = f"was ended by {signal_name} ({description})"
    problem = (
        f"{name} {cause} while {phase}; its memory peaked at {exit.peak_memory / 2**30:.2f} GiB "
        f"against a limit of {memory_limit / 2**30:.2f} GiB"
    )
    if exit.code == -signal.SIGKILL and host_peak_memory >= _OOM_FRACTION * memory_limit:
        return Fault("shard-out-of-memory", f"{problem}, so it likely ran out", MEMORY_ADVICE)
    return Fault("shard-died", problem, _REMEDIES.get(-exit.code, _DEFAULT_REMEDY))
