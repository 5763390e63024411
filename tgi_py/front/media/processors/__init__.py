"""For each family of models: an image's pixels and tokens, as transformers' processor has them."""
