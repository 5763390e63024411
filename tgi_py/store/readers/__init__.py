"""Blocking readers through which a shard gets a checkpoint's bytes."""
