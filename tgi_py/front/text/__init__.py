"""Tokenization and incremental detokenization, with stop strings."""
