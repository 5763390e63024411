"""An event loop on a thread of its own, for servers that a blocking test talks to."""

import asyncio
import threading
from contextlib import contextmanager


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
