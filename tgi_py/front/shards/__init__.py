"""Starting, calling and restarting the shard processes, on this host and on others."""
