"""The OpenAI-compatible API, independent of the transport."""
