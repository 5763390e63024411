"""LoRA adapters in the front: finding, checking, caching and assigning them to device slots."""
