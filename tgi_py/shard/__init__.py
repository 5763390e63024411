"""The process that holds weights and the KV cache, and runs steps."""
