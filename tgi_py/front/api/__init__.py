"""HTTP, SSE and gRPC dialects, each a thin map to `core.request.Request`."""
