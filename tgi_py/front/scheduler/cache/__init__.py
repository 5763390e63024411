"""Bookkeeping of the paged KV cache and of recurrent states, with prefix caching."""
