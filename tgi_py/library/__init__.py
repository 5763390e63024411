"""The engine without a server: `LLM`, `AsyncLLM` and batch files."""
