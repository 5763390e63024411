"""Who runs in the next step, and in which blocks. Synchronous, with no I/O."""
