"""Vision towers: from an image's pixels to the embeddings that stand in for its tokens."""
