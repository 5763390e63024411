"""What the front and the shards say to each other: requests, steps, and their gRPC encoding."""
