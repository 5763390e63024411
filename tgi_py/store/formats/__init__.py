"""Parsers that find a checkpoint's tensors from its file headers alone."""
