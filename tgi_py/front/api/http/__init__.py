"""The dialects over HTTP and server-sent events."""
