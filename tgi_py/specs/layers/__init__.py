"""The kinds of sublayer, one file for each: its sizes, its tensors, their split, and its cache.

A decoder layer is a mixer, which moves information between tokens, and a feed-forward.
`models/layers/` has each kind's arithmetic.
"""
