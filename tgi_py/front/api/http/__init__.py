"""The HTTP transport, with server-sent events for streaming."""
