"""Images in a shard: the cache of the vision tower's outputs, and their way into a step."""
