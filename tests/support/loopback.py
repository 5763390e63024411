"""Servers on an event loop with a thread of its own, so that a blocking test can talk to them."""

import asyncio
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def background_loop():
    """Gives `run(coroutine)`, which waits for the result."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(job):
        return asyncio.run_coroutine_threadsafe(job, loop).result()

    async def cancel_all():
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    try:
        yield run
    finally:
        run(cancel_all())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def serve_streams(handle):
    """Gives the host:port at which `handle(reader, writer)` takes connections."""
    with background_loop() as run:
        server = run(asyncio.start_server(handle, "127.0.0.1", 0))
        try:
            yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            server.get_loop().call_soon_threadsafe(server.close)


@contextmanager
def serve_app(app, tls=None, num_ports=1):
    """Gives the app's URL on each port. `tls` is a server's `SSLContext`."""

    async def start():
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        for _ in range(num_ports):
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner

    with background_loop() as run:
        runner, scheme = run(start()), "https" if tls else "http"
        try:
            yield [f"{scheme}://127.0.0.1:{port}" for _, port in runner.addresses]
        finally:
            run(runner.cleanup())
