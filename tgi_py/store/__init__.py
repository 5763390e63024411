"""From the Hub, S3 or a folder to verified bytes: resolve, check, fetch."""
