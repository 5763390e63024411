"""The GPU table, on random weights in real shapes. It needs no network."""
