"""The local download cache, in the layout of huggingface_hub's."""
