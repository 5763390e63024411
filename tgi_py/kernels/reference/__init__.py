"""The reference back end, in plain torch: the others' oracle, and a slow fallback."""
