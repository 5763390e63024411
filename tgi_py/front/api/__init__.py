"""The public APIs. A dialect (`tgi`, `openai`) maps its requests to the engine's `Request`, and
tokens to its responses; a transport (`http`, `grpc`) carries them.
"""
