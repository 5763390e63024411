"""Measurements. Each runs as `python -m bench.NAME`, and prints ratios against its goals."""
