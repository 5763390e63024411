"""Runs a model: the decoder that all families share, and the transformers fallback."""
