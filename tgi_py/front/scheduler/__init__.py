"""Continuous batching: which sequences run in each step, in which KV blocks. It does no I/O."""
