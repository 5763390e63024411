"""The dialects over gRPC."""
