"""Presents a GGUF model as the config and the tensors that transformers would have saved."""
