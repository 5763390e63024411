"""Why a shard process died, in words."""

import signal

from tgi_py.errors import Fault
from tgi_py.front.shards.process import Exit
from tgi_py.protocol.grpc_errors import MEMORY_ADVICE

# Other processes share the limit, so the kernel strikes before one shard has all of it.
_NEAR_LIMIT = 0.7
_REPORT = "please report it with this log; --kernels reference is slow, but may get round it"
_REMEDIES: dict[int, str] = {
    signal.SIGKILL: "memory does not look like the cause, so find what sent the signal",
    signal.SIGILL: "the processor lacks an instruction that torch or the kernels use; in a "
    "virtual machine pass the host's CPU model through, or try --kernels reference",
    signal.SIGBUS: "a mapped file shrank or /dev/shm is full; in a container, raise --shm-size",
}


def explain(name: str, phase: str, exit: Exit, peak_of_host: int, limit: int) -> Fault:
    """`peak_of_host` is an estimate for all the host's shards; `limit` is what they share."""
    how = f"exited with status {exit.code}"
    if exit.code < 0:
        names = {int(known): known.name for known in signal.Signals}
        words = (signal.strsignal(-exit.code) or "unknown").lower()
        how = f"was ended by {names.get(-exit.code, f'signal {-exit.code}')} ({words})"
    found = (
        f"{name} {how} while {phase}; its memory peaked at {exit.peak_memory / 2**30:.2f} GiB "
        f"against a limit of {limit / 2**30:.2f} GiB"
    )
    if exit.code == -signal.SIGKILL and peak_of_host >= _NEAR_LIMIT * limit:
        return Fault("shard-out-of-memory", f"{found}, so it likely ran out", MEMORY_ADVICE)
    return Fault("shard-died", found, _REMEDIES.get(-exit.code, _REPORT))
