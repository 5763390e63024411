"""A server for large language models. Its interfaces are the CLI, HTTP, gRPC and metrics."""

__version__ = "0.1.0"

__all__ = ["__version__"]
