"""Cuts a call of a transformers module into slices, so that steps can run between them."""

import threading
from collections.abc import Callable
from queue import SimpleQueue

import torch
from torch import Tensor, nn

from tgi_py.models.vision.job import Slices


class _AbandonedError(Exception):
    """Unwinds a call whose remaining slices nobody wants."""


def in_slices(module: nn.Module, call: Callable[[], Tensor]) -> Slices[Tensor]:
    """Runs `call` on a thread that pauses before each linear layer of `module`.

    The thread only lends its stack: it runs while its caller waits, and never beside a step.
    """
    resumes: SimpleQueue[bool] = SimpleQueue()
    reports: SimpleQueue[Tensor | Exception | None] = SimpleQueue()  # None at a pause

    def pause(*_: object) -> None:
        if threading.current_thread() is thread:
            reports.put(None)
            if not resumes.get():
                raise _AbandonedError

    def run() -> None:
        try:
            with torch.no_grad():
                reports.put(call())
        except Exception as error:
            reports.put(error)

    yield 0.0
    thread = threading.Thread(target=run, name="vision", daemon=True)
    layers = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(pause) for layer in layers]
    thread.start()
    try:
        while (report := reports.get()) is None:
            yield 0.0
            resumes.put(True)
    finally:
        resumes.put(False)
        thread.join()
        for hook in hooks:
            hook.remove()
    if isinstance(report, Exception):
        raise report
    return report
