"""Bookkeeping of the paged KV cache, with prefix caching."""
