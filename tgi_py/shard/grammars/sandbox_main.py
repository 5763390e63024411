"""The entry point of the process that forks grammar sandboxes, and a sandbox's own loop.

It indexes the vocabulary once. Then, for each socket that the shard passes it, it forks a sandbox,
in a millisecond or two. The kernel ends a sandbox that passes its limit on CPU time or memory.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil

from tgi_py.errors import InvalidRequest
from tgi_py.protocol.request import Grammar
from tgi_py.shard.grammars import messages
from tgi_py.shard.grammars.compiler import CompiledGrammar, GrammarCompiler
from tgi_py.shard.grammars.matcher import MASK_BURST_SECONDS, MASK_SECONDS, GrammarMatcher
from tgi_py.shard.grammars.messages import Channel

# Less than any of the shard's threads has, so that what fits here cannot overflow a stack there.
# glibc gives a thread 2 MiB or more by default, and a chain of 500 rules takes up to 1.25 MiB.
_STACK_BYTES = 1792 << 10
_LOW_PRIORITY = 5  # of a slow compile, which gives way to the model's threads
_POLL_MILLISECONDS = 20


class _Sandbox:
    """Compiles grammars, and follows requests through the latest, until the shard hangs up."""

    def __init__(self, channel: Channel, compiler: GrammarCompiler, vocab_size: int) -> None:
        self._channel = channel
        self._compiler = compiler
        self._mask = np.empty((1, -(-vocab_size // 32)), np.int32)
        self._compiled: CompiledGrammar | None = None
        self._matchers: dict[int, GrammarMatcher] = {}
        self._owes_reply = False
        self._reply_lock = threading.Lock()  # so that `Slow` never follows the reply
        self._process = psutil.Process()
        self._bytes_at_start = self._private_bytes()

    def run(self) -> None:
        usage = self._process.memory_info()
        cap = getattr(usage, "data", usage.vms) + messages.MAX_SANDBOX_BYTES
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        threading.stack_size(_STACK_BYTES)
        while True:
            match message := self._channel.receive():
                case messages.Compile(grammar):
                    self._start_compile(grammar)
                case messages.Follow():
                    self._channel.send(self._follow(message))
                case _:
                    return

    def _start_compile(self, grammar: Grammar) -> None:
        """On a thread, so that this one sees at once if the shard hangs up."""
        thread = threading.Thread(target=self._compile, args=(grammar,))
        self._owes_reply, slow_at = True, time.process_time() + messages.QUICK_CPU_SECONDS
        thread.start()
        (incoming := select.poll()).register(self._channel.socket, select.POLLIN)
        while self._owes_reply and time.process_time() < slow_at:
            if incoming.poll(_POLL_MILLISECONDS):
                return
        with self._reply_lock, suppress(OSError):
            if self._owes_reply:
                self._channel.send(messages.Slow())
                if thread.native_id and sys.platform == "linux":
                    os.setpriority(os.PRIO_PROCESS, thread.native_id, _LOW_PRIORITY)

    def _compile(self, grammar: Grammar) -> None:
        signal.setitimer(signal.ITIMER_PROF, messages.COMPILE_CPU_SECONDS)
        started_at, self._compiled = time.thread_time(), None
        try:
            self._compiled = compiled = self._compiler.compile(grammar)
            compiled.matcher([])
            growth = max(self._private_bytes() - self._bytes_at_start, 0)
            seconds = time.thread_time() - started_at
            self._reply(messages.Compiled(seconds, growth, list(compiled.eos_token_ids)))
        except InvalidRequest as error:
            self._reply(messages.Refused(error.message))
        except MemoryError:
            os.abort()  # as Rust does
        except BaseException:  # such as a panic
            os._exit(1)

    def _reply(self, message: messages.Message) -> None:
        with self._reply_lock:
            self._owes_reply = False
            self._channel.send(message)

    def _follow(self, message: messages.Follow) -> messages.Mask:
        assert self._compiled
        seconds = MASK_BURST_SECONDS + MASK_SECONDS * len(message.tokens)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        for finished in message.finished:
            self._matchers.pop(finished, None)
        if message.matcher not in self._matchers:
            self._matchers[message.matcher] = self._compiled.matcher([])
        matcher = self._matchers[message.matcher]
        matcher.advance(message.tokens)
        matcher.fill((), self._mask)
        return messages.Mask(self._mask.tobytes(), matcher.problem)

    def _private_bytes(self) -> int:
        usage = self._process.memory_info()
        return int(usage.rss - getattr(usage, "shared", 0))


def main() -> None:
    """Returns when the shard closes the socket that is this process's standard input."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    shard = Channel(socket.socket(fileno=0))
    vocabulary = shard.receive()
    compiler = GrammarCompiler(vocabulary.tokenizer, vocabulary.size, vocabulary.eos_token_ids)
    compiler.index_vocabulary()
    gc.freeze()  # a collection would copy every page that the sandboxes share
    sandboxes: dict[int, Channel] = {}  # by process id

    def report_exits(*_: object) -> None:
        with suppress(ChildProcessError):
            while (exited := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(exited[1])
                sandboxes.pop(exited[0]).send(messages.Ended(max(-code, 0)))

    signal.signal(signal.SIGCHLD, report_exits)
    while descriptors := socket.recv_fds(shard.socket, 1, 1)[1]:
        channel = Channel(socket.socket(fileno=descriptors[0]))
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # until its id is recorded
        if not (pid := os.fork()):
            try:
                for other in (shard, *sandboxes.values()):
                    other.socket.close()
                _Sandbox(channel, compiler, vocabulary.size).run()
            finally:
                os._exit(0)
        sandboxes[pid] = channel
        del channel
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])


if __name__ == "__main__":
    main()
