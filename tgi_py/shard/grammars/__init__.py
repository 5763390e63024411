"""Constrained decoding with llguidance. Nothing here imports torch, so the sandbox is small."""
