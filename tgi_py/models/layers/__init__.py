"""The decoder's layers, one module for each kind.

A layer calls only `Ops`, writes only to static buffers and reads no tensor's value on the host.
So a whole step can be recorded once and replayed, as a CUDA graph is.
"""
