"""What happens before a shard loads: resolving the model, checking it and downloading it."""
