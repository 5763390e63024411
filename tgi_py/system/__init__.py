"""The host's GPUs, memory, cores and network, and helpers for asyncio tasks."""
