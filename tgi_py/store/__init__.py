"""Finds, checks and fetches model files from the Hub, S3 or a local folder."""
