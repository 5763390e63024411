"""Reads, slices, repacks and quantises weights."""
