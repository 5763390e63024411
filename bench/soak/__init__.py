"""The soak test: a server on the loopback under overload, hostile callers and killed shards."""
