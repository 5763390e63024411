"""Turns requests into streams of tokens, and keeps the shards alive."""
