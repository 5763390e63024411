"""`tgi-py serve` on fake shards, which logs each use of a file by the front's event loop."""

import asyncio
import os
import runpy
import sys
import threading

MARK = "The event loop used"
_EVENTS = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.symlink")


def _report(path):
    on_loop = threading.current_thread() is threading.main_thread() and asyncio._get_running_loop()
    if on_loop and not (isinstance(path, int) or os.fsdecode(path).startswith(("/proc", "/sys"))):
        frame = sys._getframe()
        while frame.f_back and not frame.f_globals["__name__"].startswith("tgi_py."):
            frame = frame.f_back
        os.write(2, f"{MARK} {path} in {frame.f_code.co_filename}:{frame.f_lineno}\n".encode())


def _watched(function):
    def call(path, *args, **options):
        _report(path)
        return function(path, *args, **options)

    return call


if __name__ == "__main__":
    sys.addaudithook(lambda event, args: event in _EVENTS and _report(args[0] or "."))
    for name in ("stat", "lstat", "statvfs", "access", "readlink"):  # these raise no audit event
        setattr(os, name, _watched(getattr(os, name)))
    runpy.run_module("tests.support.fake_shard", run_name="__main__")
