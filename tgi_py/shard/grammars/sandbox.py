"""The shard's side of the grammar sandboxes: small processes with capped CPU time and memory."""

import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable, Sequence
from itertools import count

import numpy as np

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Grammar
from tgi_py.shard.grammars import messages
from tgi_py.shard.grammars.matcher import TOO_SLOW
from tgi_py.shard.grammars.messages import Channel
from tgi_py.system.children import python_command, python_environment

_MAIN_MODULE = "tgi_py.shard.grammars.sandbox_main"
# Wall-clock limits, for a sandbox that is stopped or starved. Its CPU timer normally comes first.
_COMPILE_TIMEOUT_SECONDS, _MASK_TIMEOUT_SECONDS = 120, 15
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # for a safe fork
_TOO_LARGE = f"it needs over {messages.MAX_SANDBOX_BYTES >> 20} MiB"
_CRASHED = "it crashed the grammar engine"
_COMPILE_PROBLEMS: dict[int, str] = {
    signal.SIGPROF: f"it takes over {messages.COMPILE_CPU_SECONDS:g} s to compile",
    signal.SIGABRT: _TOO_LARGE,
    signal.SIGSEGV: f"{_CRASHED}, as one that is nested too deeply does",
}
_MASK_PROBLEMS: dict[int, str] = {signal.SIGPROF: TOO_SLOW, signal.SIGABRT: _TOO_LARGE}


class SandboxLost(InvalidRequest):
    """A sandbox ended for none of the reasons that a grammar usually gives, such as a SIGKILL."""


class SandboxFactory:
    """Owns the process that forks sandboxes, and starts another if that one has died."""

    def __init__(self, vocabulary: messages.Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._parent: tuple[subprocess.Popen[bytes], Channel] | None = None

    def start(self) -> Channel:
        """Blocks while a new parent process starts."""
        with self._lock:
            if self._parent is None or self._parent[0].poll() is not None:
                ours, theirs = socket.socketpair()
                with theirs:
                    process = subprocess.Popen(
                        python_command(_MAIN_MODULE),
                        stdin=theirs.fileno(),
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.DEVNULL,  # the request's error reports a crash
                        env=python_environment() | _ONE_THREAD,
                    )
                self._parent = process, Channel(ours)
                self._parent[1].send(self._vocabulary)
            return self._parent[1]

    def fork(self, sandbox: "Sandbox") -> None:
        with sandbox.other_end as theirs:
            socket.send_fds(self.start().socket, [b"f"], [theirs.fileno()])


class Sandbox:
    """One sandbox process. It is forked on first use, and ends on `close` or when dropped."""

    def __init__(self, factory: SandboxFactory) -> None:
        ours, self.other_end = socket.socketpair()
        self._factory = factory
        self._channel = Channel(ours)
        self._eos_token_ids: list[int] = []
        self._matcher_ids = count()
        self._finished_matchers: list[int] = []
        self._problem: str | None = None

    def compile(self, grammar: Grammar, on_slow: Callable[[], object]) -> messages.Compiled:
        """Blocks until it is done, or until another thread closes it. Raises `InvalidRequest`."""
        if self.other_end.fileno() >= 0:
            self._factory.fork(self)
        self._channel.socket.settimeout(_COMPILE_TIMEOUT_SECONDS)
        self._channel.send(messages.Compile(grammar))
        while isinstance(reply := self._channel.receive(), messages.Slow):
            on_slow()
        self._channel.socket.settimeout(_MASK_TIMEOUT_SECONDS)
        if isinstance(reply, messages.Compiled):
            self._eos_token_ids = reply.eos_token_ids
            return reply
        if isinstance(reply, messages.Refused):
            raise InvalidRequest(reply.message, field="grammar")
        problem = _COMPILE_PROBLEMS.get(reply.signal)
        raise (InvalidRequest if problem else SandboxLost)(
            f"`grammar` is too complex: {problem or _CRASHED}", field="grammar"
        )

    def matcher(self, generated: list[int]) -> "SandboxMatcher":
        """A matcher for the grammar that was compiled last."""
        matcher = SandboxMatcher(self, next(self._matcher_ids), self._eos_token_ids, generated)
        weakref.finalize(matcher, self._finished_matchers.append, matcher.id)
        return matcher

    def follow(self, matcher_id: int, tokens: list[int]) -> messages.Mask:
        if not self._problem:
            finished = [self._finished_matchers.pop() for _ in range(len(self._finished_matchers))]
            self._channel.send(messages.Follow(matcher_id, tokens, finished))
            if isinstance(reply := self._channel.receive(), messages.Mask):
                return reply
            self._problem = _MASK_PROBLEMS.get(reply.signal, _CRASHED)
        return messages.Mask(b"", self._problem)

    def close(self) -> None:
        self._channel.hang_up()


class SandboxMatcher:
    """The `Matcher` that runs in a sandbox. It takes one round trip for a token, and no drafts."""

    def __init__(
        self, sandbox: Sandbox, id: int, eos_token_ids: Sequence[int], generated: list[int]
    ) -> None:
        self.id = id
        self.eos_token_ids = eos_token_ids
        self.problem: str | None = None
        self._sandbox = sandbox
        self._unsent = list(generated)

    def advance(self, tokens: list[int]) -> None:
        self._unsent += tokens

    def allowed_prefix(self, drafts: list[int]) -> list[int]:
        return []

    def fill(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        mask, self._unsent = self._sandbox.follow(self.id, self._unsent), []
        self.problem = mask.problem
        if not mask.problem:
            masks[0] = np.frombuffer(mask.bits, np.int32)
